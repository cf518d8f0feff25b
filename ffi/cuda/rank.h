// One rank of the CUDA backend: its window in device memory, its peers' windows, and the calls.
#pragma once

#include <memory>

#include "core/shared_memory.h"
#include "core/wiring.h"
#include "cuda/kernels.h"

namespace afd::gpu {

class Rank {
 public:
  static constexpr bool kHasSmallPath = true;
  using Stream = cudaStream_t;

  explicit Rank(const RankOptions& options);
  Rank(const Rank&) = delete;
  // Frees the window. No peer may have it mapped any more.
  ~Rank();

  // What peers need to map this rank's window.
  std::string handle() const;
  // Ranks on other hosts have an empty handle.
  void connect(const std::vector<std::string>& handles);
  // Turns later kernels away, waits for running ones, and unmaps the peers' windows.
  void disconnect();
  Stats stats() const;
  const Endpoint& endpoint() const { return endpoint_; }
  std::shared_ptr<Dock> dock() const { return dock_; }

  void dispatch(Stream stream, const DispatchArgs& args) {
    relay_.wires ? send(endpoint_, relay_, args, stream) : gpu::dispatch(endpoint_, args, stream);
  }
  void receive(Stream stream, const ReceiveArgs& args) {
    if (relay_.wires) spread(endpoint_, relay_, args, stream);
    gpu::receive(endpoint_, args, {stream, relay_.wires && overlap_});
  }
  void reply(Stream stream, const ReplyArgs& args) {
    gpu::reply(endpoint_, args, stream);
    if (relay_.wires) gather(endpoint_, relay_, args.tokens, {stream, overlap_});
  }
  void combine(Stream stream, const CombineArgs& args) {
    relay_.wires ? collect(endpoint_, relay_, args, stream) : gpu::combine(endpoint_, args, stream);
  }
  void barrier(Stream stream) { gpu::barrier(endpoint_, windows_, stream); }
  void copy(Stream stream, void* to, const void* from, size_t bytes) { gpu::copy(endpoint_, to, from, bytes, stream); }

 private:
  void allocate(const RankOptions& options);
  void release();
  void transfer(void* to, const void* from, size_t bytes) const;

  int device_;
  Wiring wiring_;
  SharedMemory board_;
  std::shared_ptr<Dock> dock_;
  Relay relay_{};
  bool overlap_ = false;           // receive with spread, and gather with reply
  cudaStream_t stream_ = nullptr;  // for set-up and statistics, so that they never queue behind a waiting kernel
  char* window_ = nullptr;
  std::vector<std::shared_ptr<char>> mapped_;
  Windows windows_{};
  Endpoint endpoint_;
};

struct DeviceInfo {
  std::string name, uuid;
  int sms;
  bool orders_rdma;  // a kernel that sees an RDMA write also sees those fenced before it
};

// These throw, with the reason, where CUDA cannot run.
int device_count();
DeviceInfo device_info(int device);

}  // namespace afd::gpu
