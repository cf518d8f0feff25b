// What the kernels that serve wires share. blockIdx.y picks a wire, and the blocks along x are that wire's crew.
#pragma once

#include "cuda/arrivals.cuh"
#include "cuda/kernels.h"
#include "cuda/piece.cuh"

namespace afd::gpu {

constexpr int kPieceBytes = kLargeVectors * kWarpBytes;
constexpr int kReaderItems = 4, kStagedWriters = 4;

// The wires, in shared memory once a barrier has passed. Their loads then go out with the kernel's first.
AFD_DEVICE const Wire* fetch_wires(const Endpoint& e, const Relay& relay) {
  __shared__ Wire wires[kMaxRanks];
  if (threadIdx.x < relay.wires) wires[threadIdx.x] = e.control->switchboard.wires[threadIdx.x];
  return wires;
}

// How a row is cut. An item is one piece of one row.
struct Pieces {
  Divisor per_row;

  static Pieces of(const Layout& layout) { return {Divisor::of(ceil_div(layout.row_bytes, kPieceBytes))}; }

  // An SM reads slowly across PCIe, so readers spread out.
  dim3 readers(const Endpoint& e, int wires, int tokens) const {
    return grid(e, wires, tokens, kReaderItems, e.blocks);
  }

  // Writers keep together, since a crew of one saves a fence. A few blocks fill PCIe, and with more, a wave's fence
  // would only queue behind the next wave's rows.
  dim3 writers(const Endpoint& e, const Relay& relay, int tokens) const {
    return grid(e, relay.wires, tokens, kMostWarps, relay.all_staged ? kStagedWriters : e.blocks);
  }

  // As far as the blocks go, each has at most `items`.
  dim3 grid(const Endpoint& e, int wires, int tokens, int items, int most_crew) const {
    const int lines = std::min(wires, e.blocks);
    const int64_t wanted = ceil_div<int64_t>(int64_t{tokens} * per_row.value, items);
    return dim3(std::clamp<int64_t>(wanted, 1, std::min(most_crew, e.blocks / lines)), lines);
  }

  // Calls `move(row, byte)` for this warp's items among those of rows `first` to `end`, which `move` may lower. Blocks
  // take whole rows in turn, so that all have some of the earliest, and a block's first `movers` warps take its items.
  template <class Move>
  AFD_DEVICE void deal(int first, const int& end, int movers, Move move) const {
    if (warp() >= movers) return;
    AFD_ROLLED for (int row = first + blockIdx.x, piece = warp();; piece += movers) {
      row += piece / per_row * gridDim.x, piece = piece % per_row;
      if (row >= end) return;
      move(row, piece * kPieceBytes + lane() * 16);
    }
  }
};

// A parcel for another host is rung for in waves, so that the first travels while the rest are written. They grow, as
// the network is the slower. Each costs a fence, which pays far sooner across PCIe.
struct Waves {
  static constexpr size_t kStagedBytes = 96 << 10, kDirectBytes = 1 << 20;  // for two; four times that for three
  uint32_t rows, count;

  AFD_DEVICE Waves(const Relay& relay, const Wire& wire, uint32_t rows) : rows(rows) {
    const size_t bytes = wire.near ? 0 : relay.out.bytes(rows), least = wire.staged ? kStagedBytes : kDirectBytes;
    count = 1 + (bytes >= least) + (bytes >= 4 * least);
  }

  // A wave's first row.
  AFD_DEVICE uint32_t start(uint32_t wave) const {
    return wave == count ? rows : wave * wave * (count == 2 ? rows / 4 : rows / 9);
  }

  // By the whole block, once it has written its part of the wave. The last block of the crew rings.
  AFD_DEVICE void ring(const Endpoint& e, int w, const Wire& wire, Cursor cursor, int wave, uint32_t records,
                       bool well) const {
    if (!__syncthreads_and(well) || threadIdx.x) return;
    if (gridDim.x > 1) {
      fence_device();  // releases the block's writes, which the barrier has ordered before it, to the last block
      if (atomicInc(&e.control->switchboard.finished_blocks[w][wave], gridDim.x - 1) != gridDim.x - 1) return;
    }
    fence_system();  // acquires the other blocks' writes, and releases all to whoever answers the bell
    store_relaxed(wire.bells + cursor.row_slot, Mark::of(cursor.sequence, records, wave + 1 == count).word);
  }
};

// The rounded sum of one piece of the rows of `sources`, in their order. The loads of several are in flight at once,
// as they may cross PCIe. `settle(source, row, part)` may then wait for each, and `leave(row)` follows its use.
template <class Codec, class RowOf, class Settle, class Leave>
AFD_DEVICE Piece<kLargeVectors> sum_rows(const Layout& layout, RankSet sources, int byte, RowOf row_of, Settle settle,
                                         Leave leave) {
  constexpr int kAtOnce = 2;
  Sum<Codec, kLargeVectors> sum;
  AFD_ROLLED while (sources) {
    Piece<kLargeVectors> parts[kAtOnce] = {};
    int taken[kAtOnce];
    char* rows[kAtOnce];
    AFD_UNROLLED for (int r = 0; r < kAtOnce; ++r) {
      if ((taken[r] = pop(sources)) >= 0) rows[r] = row_of(taken[r]);
    }
    AFD_UNROLLED for (int r = 0; r < kAtOnce; ++r) if (taken[r] >= 0) parts[r].read_box(layout, rows[r], byte);
    AFD_UNROLLED for (int r = 0; r < kAtOnce; ++r) {
      if (taken[r] < 0) break;
      settle(taken[r], rows[r], parts[r]);
      sum.add(parts[r].vectors, 1);
      leave(rows[r]);
    }
  }
  return sum.rounded();
}

}  // namespace afd::gpu
