// How a call's rows are cut into pieces and dealt to blocks. One warp moves one piece: 1, 2 or 4 vectors of
// 16 bytes in each lane. blockIdx.x picks a span of tokens, and blockIdx.y a share of each row's pieces.
#pragma once

#include <algorithm>

#include "core/calls.h"
#include "core/layout.h"

namespace afd::gpu {

constexpr int kLanes = 32;
constexpr int kMostWarps = 32;
constexpr int kFewestWarps = 4;
constexpr int kMostThreads = kMostWarps * kLanes;
constexpr int kWarpBytes = kLanes * 16;

// From this many bytes a sender releases its rows in several waves, so that the receiver can start early.
constexpr int64_t kWaveBytes = 2 << 20;
static_assert(kWaveBytes > kSmallBytes, "small exchanges have one wave");

AFD_INLINE int waves_for(int tokens, const Shape& shape) {
  return int64_t{tokens} * shape.row_bytes() >= kWaveBytes ? Plan::kMaxWaves : 1;
}

struct Tiling {
  int32_t vectors, pieces;  // in a lane; in a row
  int32_t spans, shares;    // the grid
  int32_t span_tokens;      // the most in a span
  int32_t warps;

  struct Request {
    int tokens, row_bytes, blocks;
    bool whole_rows;  // a block that flags a row must have written all of it
    int most_vectors = 4;
    int spare_warps = 0;  // wanted for other work than rows
    int spans = 0;        // if they are given
  };

  // Pieces are as small as they can be while each has a warp to itself, since that is the shortest path.
  static Tiling of(const Request& r) {
    const int64_t tokens = std::max(r.tokens, 1), movers = r.blocks * (kMostWarps - r.spare_warps);
    Tiling t{};
    for (t.vectors = 1;; t.vectors *= 2) {
      t.pieces = ceil_div(r.row_bytes, t.vectors * kWarpBytes);
      if (t.vectors == r.most_vectors || tokens * t.pieces <= movers) break;
    }
    // Of equally even grids, that with the most shares: more tokens in a span average out their routes.
    int64_t least = INT64_MAX;
    const int most_shares = r.whole_rows ? 1 : std::min(t.pieces, r.blocks / std::max(r.spans, 1));
    for (int shares = 1; shares <= most_shares; ++shares) {
      const int64_t spans = r.spans ? r.spans : std::min<int64_t>(tokens, r.blocks / shares);
      const int64_t work = ceil_div(tokens, spans) * ceil_div(t.pieces, shares);
      if (work > least) continue;
      least = work;
      t.spans = spans;
      t.shares = shares;
    }
    t.span_tokens = ceil_div<int64_t>(tokens, t.spans);
    t.warps = std::clamp<int64_t>(least + r.spare_warps, kFewestWarps, kMostWarps);
    return t;
  }

  // Room for one span in the plan.
  AFD_INLINE int list_visits() const { return round_up(span_tokens, Plan::kMaxWaves); }
};

}  // namespace afd::gpu
