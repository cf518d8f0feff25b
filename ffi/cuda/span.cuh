// A block's tokens, and the order in which its warps go through them.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tiling.h"

#define AFD_DEVICE __device__ __forceinline__
#define AFD_KERNEL __global__ __launch_bounds__(kMostThreads, 1) void
// A lone warp issues about 300 instructions a microsecond, so setting up an unrolled loop that runs once is dear.
#define AFD_ROLLED _Pragma("unroll 1")

namespace afd::gpu {

constexpr uint32_t kAllLanes = 0xffffffff;

AFD_DEVICE int lane() { return threadIdx.x % kLanes; }
AFD_DEVICE int warp() { return threadIdx.x / kLanes; }
AFD_DEVICE int warps() { return blockDim.x / kLanes; }
AFD_DEVICE int block() { return blockIdx.y * gridDim.x + blockIdx.x; }
AFD_DEVICE int blocks() { return gridDim.x * gridDim.y; }

// Removes and returns the lowest member of a set.
AFD_DEVICE int pop(uint64_t& set) {
  const int lowest = __ffsll(set) - 1;
  set &= set - 1;
  return lowest;
}

// Consecutive tokens, visited wave by wave. A sender's token t is in wave t % waves. So every span on the other
// side, however that side divides its work, gets some of its rows with each wave.
struct Span {
  static_assert(Plan::kMaxWaves == 4);
  int32_t first, count;
  int32_t waves;  // 1, 2 or 4
  int32_t phase;  // the wave of the first token
  int32_t visits_per_wave;

  AFD_DEVICE static Span of(int first, int count, int waves, int phase) {
    return {first, count, waves, phase, (count + waves - 1) >> (waves >> 1)};
  }
  AFD_DEVICE static Span of_block(int tokens, int span_tokens, int waves) {
    const int first = min(blockIdx.x * span_tokens, tokens);
    return of(first, min(span_tokens, tokens - first), waves, first);
  }

  AFD_DEVICE int visits() const { return waves * visits_per_wave; }
  // From `first`. Where `count` is not a whole number of waves, some visits fall past it.
  AFD_DEVICE int offset_of(int visit) const {
    if (waves == 1) return visit;
    const int passed = (visit >= visits_per_wave) + (visit >= 2 * visits_per_wave) + (visit >= 3 * visits_per_wave);
    const int wave = min(passed, waves - 1);
    return (visit - wave * visits_per_wave) * waves + ((wave - phase) & (waves - 1));
  }
  AFD_DEVICE int visit_of(int offset) const {
    return ((offset + phase) & (waves - 1)) * visits_per_wave + (offset >> (waves >> 1));
  }
};

// Where in its row this lane's part of an item starts. The last share may run past the row's end.
template <int kVectors>
AFD_DEVICE int byte_of(const Items& items, int item) {
  return (blockIdx.y * items.per_visit.value + item % items.per_visit) * (kVectors * kWarpBytes) + lane() * 16;
}

// Calls `move(item)` for each of this warp's items, starting with `warp()`. If rows are `flagged`, the last warp moves
// none. Instead it waits for each wave, fences, and raises its flags, so that no mover ever stalls on a fence.
// `find_flags(visit)` gives a function that raises those of a visit, which may be -1 for none.
template <class Move, class FindFlags>
AFD_DEVICE void send_in_waves(int waves, int visits_per_wave, const Items& items, bool flagged, Move move,
                              FindFlags find_flags) {
  const int movers = warps() - flagged, per_wave = visits_per_wave * items.per_visit.value;
  // Items differ in length and a wave ends with its last, so the next goes to whichever mover is free.
  __shared__ int taken;
  if (flagged) {
    if (threadIdx.x == 0) taken = movers;
    __syncthreads();
  }
  int wave = 0;
  if (warp() < movers) {
    AFD_ROLLED for (int item = warp();;) {
      AFD_ROLLED for (; wave < waves && item >= (wave + 1) * per_wave; ++wave) if (flagged) arrive_at(1 + wave);
      if (wave == waves) return;
      move(item);
      item = flagged ? __shfl_sync(kAllLanes, lane() == 0 ? atomicAdd(&taken, 1) : 0, 0) : item + movers;
    }
  }
  AFD_ROLLED for (; wave < waves; ++wave) {
    const int first = wave * visits_per_wave;
    const auto raise = find_flags(lane() < visits_per_wave ? first + lane() : -1);  // while no one waits for them
    wait_at(1 + wave);  // orders the movers' stores before the fence
    fence_system();     // so a receiver that acquires a flag stored after it sees the whole row
    raise();
    AFD_ROLLED for (int v = lane() + kLanes; v < visits_per_wave; v += kLanes) find_flags(first + v)();
  }
}

}  // namespace afd::gpu
