#include "cuda/rank.h"

#include <cuda.h>

#include <cstring>
#include <map>
#include <mutex>

namespace afd::gpu {
namespace {

// Null where there is no driver.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function*>(function);
}

// Puts back the thread's context, not its device. A thread with no context is on device 0 by default, and to set that
// device would cost GPU 0 a context for each process of the host.
class OnDevice {
 public:
  explicit OnDevice(int device) {
    static auto* get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
    if (get) get(&before_);
    cudaSetDevice(device);
  }
  ~OnDevice() {
    static auto* set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
    if (set) set(before_);
  }

 private:
  CUcontext before_ = nullptr;
};

// A captured graph may be replayed after its exchange has closed, and its kernels then still read their control
// block. So blocks are never freed. They are used again under a new generation, which turns old kernels away.
class ControlPool {
 public:
  static ControlPool& instance() {
    static auto* pool = new ControlPool;
    return *pool;
  }

  std::pair<Control*, uint32_t> take(int device) {
    const std::lock_guard lock(mutex_);
    Control* control;
    if (auto spare = spares_.find(device); spare != spares_.end()) {
      control = spare->second;
      spares_.erase(spare);
    } else {
      check(cudaMalloc(&control, sizeof(Control)), "allocate a control block");
    }
    return {control, ++generations_};
  }

  void give_back(int device, Control* control) {
    const std::lock_guard lock(mutex_);
    spares_.emplace(device, control);
  }

 private:
  std::mutex mutex_;
  std::multimap<int, Control*> spares_;
  uint32_t generations_ = 0;
};

struct Handle {
  pid_t process;
  int device;
  char* pointer;
  cudaIpcMemHandle_t ipc;
};

void enable_peer_access(int device, int peer) {
  if (device == peer) return;
  int possible = 0;
  check(cudaDeviceCanAccessPeer(&possible, device, peer), "ask about peer access");
  if (!possible)
    throw std::runtime_error("GPU " + std::to_string(device) + " has no peer access to GPU " + std::to_string(peer) +
                             "; `nvidia-smi topo -p2p w` shows which pairs have");
  const cudaError_t error = cudaDeviceEnablePeerAccess(peer, 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
  } else {
    check(error, "enable peer access");
  }
}

// Another process's window. Ranks of this process on one device share the mapping, as CUDA requires.
std::shared_ptr<char> map_window(int device, const cudaIpcMemHandle_t& ipc) {
  static std::mutex mutex;
  static std::map<std::pair<int, std::string>, std::weak_ptr<char>> mappings;
  const std::lock_guard lock(mutex);
  std::erase_if(mappings, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<char>& known = mappings[{device, std::string(ipc.reserved, sizeof ipc.reserved)}];
  if (auto window = known.lock()) return window;
  void* pointer;
  check(cudaIpcOpenMemHandle(&pointer, ipc, cudaIpcMemLazyEnablePeerAccess),
        "map a peer's window (the two GPUs need peer access, and each must be visible to both processes)");
  std::shared_ptr<char> window(static_cast<char*>(pointer), cudaIpcCloseMemHandle);
  known = window;
  return window;
}

// Kernels reach pinned host memory at the host's own addresses.
Dock::Memory dock_memory(int device, size_t bytes, bool on_gpu) {
  void* data;
  const std::string action = "allocate " + std::to_string(bytes) + " bytes for parcels (lower capacity or depth)";
  check(on_gpu ? cudaMalloc(&data, bytes) : cudaHostAlloc(&data, bytes, cudaHostAllocMapped), action.c_str());
  if (!on_gpu) memset(data, 0, bytes);
  const auto release = [=](char* data) {
    const OnDevice here(device);
    on_gpu ? cudaFree(data) : cudaFreeHost(data);
  };
  return {{static_cast<char*>(data), release}, bytes, on_gpu, !on_gpu};
}

}  // namespace

Rank::Rank(const RankOptions& o)
    : device_(o.device),
      wiring_(o.shape, o.pairings, kHasSmallPath),
      board_(o.board_path),
      endpoint_(Endpoint::of(o.shape, o.rank, o.timeout_seconds, kHasSmallPath)) {
  try {
    allocate(o);
  } catch (...) {
    release();
    throw;
  }
}

Rank::~Rank() { release(); }

void Rank::allocate(const RankOptions& o) {
  const OnDevice here(device_);
  check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
  load_dispatch(o.shape);
  load_receive(o.shape);
  load_reply(o.shape);
  load_combine(o.shape);
  load_probes();
  if (wiring_.spans_hosts()) load_send_and_collect(o.shape), load_spread_and_gather(o.shape);
  overlap_ = wiring_.spans_hosts() && kernels_can_overlap();
  endpoint_.blocks = o.num_sms;

  const size_t bytes = wiring_.sizes(o.rank).window;
  const std::string action = "allocate a window of " + std::to_string(bytes) +
                             " bytes (lower capacity or depth, or leave it room with XLA_PYTHON_CLIENT_MEM_FRACTION)";
  check(cudaMalloc(&window_, bytes), action.c_str());
  check(cudaMemsetAsync(window_, 0xff, bytes, stream_), "mark a window empty");

  dock_ = wiring_.make_dock(
      o, [&](size_t bytes, bool is_cargo) { return dock_memory(device_, bytes, is_cargo && o.gpu_direct); });
  if (dock_ && o.gpu_direct) dock_->adopt_thread = [device = device_] { cudaSetDevice(device); };

  check(cudaHostRegister(board_.data(), board_.bytes(), cudaHostRegisterMapped), "pin the board");
  check(cudaHostGetDevicePointer(&endpoint_.board, board_.data(), 0), "map the board");

  std::tie(endpoint_.control, endpoint_.generation) = ControlPool::instance().take(device_);
  const auto control = std::make_unique<Control>();
  control->open(endpoint_.generation, o.first_sequence);
  transfer(endpoint_.control, control.get(), sizeof(Control));
}

// Errors are passed over: at exit the runtime may have gone already.
void Rank::release() {
  const OnDevice here(device_);
  disconnect();
  if (endpoint_.control) ControlPool::instance().give_back(device_, endpoint_.control);
  if (endpoint_.board) cudaHostUnregister(board_.data());
  cudaFree(window_);
  if (stream_) cudaStreamDestroy(stream_);
  cudaGetLastError();
}

void Rank::transfer(void* to, const void* from, size_t bytes) const {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy a control block");
  check(cudaStreamSynchronize(stream_), "copy a control block");
}

std::string Rank::handle() const {
  const OnDevice here(device_);
  Handle handle{getpid(), device_, window_, {}};
  check(cudaIpcGetMemHandle(&handle.ipc, window_), "export a window");
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

void Rank::connect(const std::vector<std::string>& handles) {
  const OnDevice here(device_);
  for (size_t r = 0; r < handles.size(); ++r) {
    if (handles[r].empty()) continue;
    Handle handle;
    if (handles[r].size() != sizeof handle) throw std::runtime_error("a peer's window is not a CUDA window");
    memcpy(&handle, handles[r].data(), sizeof handle);
    if (handle.process == getpid()) {
      enable_peer_access(device_, handle.device);
      windows_.of[r] = handle.pointer;
    } else {
      windows_.of[r] = mapped_.emplace_back(map_window(device_, handle.ipc)).get();
    }
  }
  if (!wiring_.spans_hosts()) return endpoint_.connect(windows_.of);
  Switchboard switchboard{};
  relay_ = wiring_.connect(endpoint_, switchboard, windows_, dock_.get());
  transfer(&endpoint_.control->switchboard, &switchboard, sizeof switchboard);
}

void Rank::disconnect() {
  const OnDevice here(device_);
  if (endpoint_.window) {
    cudaMemsetAsync(&endpoint_.control->gate, 0, sizeof(uint32_t), stream_);
    cudaDeviceSynchronize();
    endpoint_.window = nullptr;
  }
  mapped_.clear();
}

Stats Rank::stats() const {
  const OnDevice here(device_);
  const auto control = std::make_unique<Control>();
  transfer(control.get(), endpoint_.control, sizeof(Control));
  return Stats::of(endpoint_, *control);
}

int device_count() {
  int count;
  check(cudaGetDeviceCount(&count), "find a GPU");
  return count;
}

DeviceInfo device_info(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device), "describe a GPU");
  return {properties.name,
          {properties.uuid.bytes, sizeof properties.uuid.bytes},
          properties.multiProcessorCount,
          properties.gpuDirectRDMAWritesOrdering >= cudaGPUDirectRDMAWritesOrderingOwner};
}

}  // namespace afd::gpu
