// Two kernels that only the benchmark uses: an all-rank barrier, and a copy that measures the memory's speed.
#include "cuda/kernels.h"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// A thread for each rank.
AFD_KERNEL barrier_kernel(const __grid_constant__ Endpoint e, const __grid_constant__ Windows windows) {
  const Turn turn(e, e.control->started);
  const int64_t round = e.control->barriers + 1;
  if (!__syncthreads_and(turn.working(e))) return;
  if (threadIdx.x == 0) e.control->barriers = round;
  const int rank = threadIdx.x;
  if (rank >= e.shape.ranks()) return;
  // Release and acquire, as a barrier that guards boxes would need.
  store_release(&windows.head(rank).barriers[e.rank], round);
  const int64_t* arrival = &windows.head(e.rank).barriers[rank];
  wait(e, rank - e.first_peer, turn.cursor, [&] { return load_acquire(arrival) >= round; });
}

AFD_KERNEL copy_kernel(uint4* to, const uint4* from, size_t vectors) {
  constexpr int kInFlight = 16;
  for (size_t first = blockIdx.x * kInFlight * kMostThreads + threadIdx.x; first < vectors;
       first += gridDim.x * kInFlight * kMostThreads) {
    uint4 held[kInFlight];
    for (int i = 0; i < kInFlight; ++i)
      if (const size_t at = first + i * kMostThreads; at < vectors) held[i] = load_once(from + at, Cache::kKeep);
    for (int i = 0; i < kInFlight; ++i)
      if (const size_t at = first + i * kMostThreads; at < vectors) to[at] = held[i];
  }
}

}  // namespace

void barrier(const Endpoint& e, const Windows& windows, cudaStream_t stream) {
  launch(barrier_kernel, 1, ceil_div(e.shape.ranks(), kLanes), 0, stream, e, windows);
}

void copy(const Endpoint& e, void* to, const void* from, size_t bytes, cudaStream_t stream) {
  launch(copy_kernel, e.blocks, kMostWarps, 0, stream, static_cast<uint4*>(to), static_cast<const uint4*>(from),
         bytes / 16);
}

void load_probes() {
  load(barrier_kernel);
  load(copy_kernel);
}

}  // namespace afd::gpu
