// A block's tokens, and the order in which its warps go through them.
#pragma once

#include "cuda/ptx.cuh"
#include "cuda/tiling.h"

#define AFD_DEVICE __device__ __forceinline__
#define AFD_KERNEL __global__ __launch_bounds__(kMostThreads, 1) void

namespace afd::gpu {

constexpr uint32_t kAllLanes = 0xffffffff;

AFD_DEVICE int lane() { return threadIdx.x % kLanes; }
AFD_DEVICE int warp() { return threadIdx.x / kLanes; }
AFD_DEVICE int warps() { return blockDim.x / kLanes; }
AFD_DEVICE int block() { return blockIdx.y * gridDim.x + blockIdx.x; }
AFD_DEVICE int blocks() { return gridDim.x * gridDim.y; }

// Removes and returns the lowest member of a set.
AFD_DEVICE int pop(uint32_t& set) {
  const int lowest = __ffs(set) - 1;
  set &= set - 1;
  return lowest;
}

AFD_DEVICE int pop(uint64_t& set) {
  const int lowest = __ffsll(set) - 1;
  set &= set - 1;
  return lowest;
}

// Consecutive tokens, visited wave by wave. A sender's token t is in wave t % waves. So every span on the other
// side, however that side divides its work, gets some of its rows with each wave.
struct Span {
  int32_t first, count;
  int32_t waves;  // a power of two
  int32_t phase;  // the wave of the first token
  int32_t visits_per_wave;

  AFD_DEVICE static Span of(int first, int count, int waves, int phase) {
    return {first, count, waves, phase, waves == 1 ? count : ceil_div(count, Plan::kMaxWaves)};
  }
  AFD_DEVICE static Span of_block(int tokens, int span_tokens, int waves) {
    const int first = min(blockIdx.x * span_tokens, tokens);
    return of(first, min(span_tokens, tokens - first), waves, first);
  }

  AFD_DEVICE int visits() const { return waves * visits_per_wave; }
  // From `first`. Where `count` is not a whole number of waves, some visits fall past it.
  AFD_DEVICE int offset_of(uint32_t visit) const {
    if (waves == 1) return visit;
    const int wave = visit / visits_per_wave;
    return (visit - wave * visits_per_wave) * waves + ((wave - phase) & (waves - 1));
  }
  AFD_DEVICE int visit_of(int offset) const {
    return waves == 1 ? offset : ((offset + phase) & (waves - 1)) * visits_per_wave + offset / Plan::kMaxWaves;
  }
};

// Numbers this block's (visit, piece) pairs, which its warps take in turn.
struct Items {
  uint32_t per_visit;

  AFD_DEVICE explicit Items(const Tiling& tiling) : per_visit(ceil_div(tiling.pieces - blockIdx.y, gridDim.y)) {}
  AFD_DEVICE int visit(uint32_t item) const { return item / per_visit; }
  AFD_DEVICE int piece(uint32_t item) const { return blockIdx.y + item % per_visit * gridDim.y; }
};

// Calls `move(item, next_item)` for each of this warp's items. If rows are `flagged`, the last warp moves none.
// Instead it waits for each wave, fences, and calls `flag(visit)`, so that no mover ever stalls on a fence.
template <class Move, class Flag>
AFD_DEVICE void send_in_waves(int waves, int visits_per_wave, Items items, bool flagged, Move move, Flag flag) {
  const int movers = warps() - flagged;
  uint32_t item = warp();
  for (int wave = 0; wave < waves; ++wave) {
    const int end = (wave + 1) * visits_per_wave;
    if (warp() < movers) {
      for (; item < end * items.per_visit; item += movers) move(item, item + movers);
      if (flagged) arrive_at(1 + wave);
    } else {
      wait_at(1 + wave);  // orders the movers' stores before the fence
      fence_system();     // so a receiver that acquires a flag stored after it sees the whole row
      for (int visit = end - visits_per_wave + lane(); visit < end; visit += kLanes) flag(visit);
    }
  }
}

}  // namespace afd::gpu
