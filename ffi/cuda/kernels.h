// The kernels' launchers. No block ever waits for another block of its kernel.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/calls.h"
#include "core/rank.h"
#include "cuda/tiling.h"

namespace afd::gpu {

// Where a kernel is launched. If it `overlaps`, it may start before the kernel ahead of it has ended.
struct Queue {
  cudaStream_t stream;
  bool overlaps;

  Queue(cudaStream_t stream, bool overlaps = false) : stream(stream), overlaps(overlaps) {}
};

void dispatch(const Endpoint& e, const DispatchArgs& args, cudaStream_t stream);
void receive(const Endpoint& e, const ReceiveArgs& args, Queue queue);
// Whether the call suits that kernel, which has then been launched.
bool receive_small(const Endpoint& e, const ReceiveArgs& args, Queue queue);
void reply(const Endpoint& e, const ReplyArgs& args, cudaStream_t stream);
void combine(const Endpoint& e, const CombineArgs& args, cudaStream_t stream);
// Across hosts, these two are the attention side's calls.
void send(const Endpoint& e, const Relay& relay, const DispatchArgs& args, cudaStream_t stream);
void collect(const Endpoint& e, const Relay& relay, const CombineArgs& args, cudaStream_t stream);
// A gateway runs these before its receive and after its reply. `tokens` is receive's bound.
void spread(const Endpoint& e, const Relay& relay, const ReceiveArgs& args, cudaStream_t stream);
void gather(const Endpoint& e, const Relay& relay, int tokens, Queue queue);
void barrier(const Endpoint& e, const Windows& windows, cudaStream_t stream);
void copy(const Endpoint& e, void* to, const void* from, size_t bytes, cudaStream_t stream);

// CUDA loads a kernel on first use, and that can block behind a waiting kernel. These load them beforehand.
void load_dispatch(const Shape& shape);
void load_receive(const Shape& shape);
void load_receive_small(const Shape& shape);
void load_reply(const Shape& shape);
void load_combine(const Shape& shape);
void load_send_and_collect(const Shape& shape);
void load_spread_and_gather(const Shape& shape);
void load_probes();
// Whether this GPU, and the code that it runs, let kernels overlap.
bool kernels_can_overlap();

// Reply reads the plan span by span, so it needs receive's tiling.
Tiling receive_tiling(const Endpoint& e, int tokens);

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // clears it
  throw std::runtime_error(std::string("CUDA could not ") + action + ": " + cudaGetErrorString(error));
}

template <class Kernel>
void load(Kernel kernel, int most_shared_bytes = 0) {
  check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_shared_bytes),
        "load a kernel on this GPU");
}

template <class... Args>
void launch(void (*kernel)(Args...), dim3 grid, int warps, size_t shared_bytes, Queue queue, const Args&... args) {
  const void* pointers[] = {&args...};
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = true;
  const cudaLaunchConfig_t config{grid, warps * kLanes, shared_bytes, queue.stream, &overlap, queue.overlaps};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), const_cast<void**>(pointers)),
        "launch a kernel");
}

}  // namespace afd::gpu
