// How the two receive kernels read their boxes.
#pragma once

#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {

constexpr int kWarpSlots = 4 * kLanes;

struct Place {
  int32_t sender, token;
};

// Whether each lane's header suits the call. `tag` is the one that all must have, which sender 0 sets if the call
// was given none.
AFD_DEVICE bool check_headers(const Endpoint& e, const ReceiveArgs& args, Cursor cursor, int sender, bool came,
                              Header header, int32_t& tag) {
  if (!args.tag.given && sender < kLanes) tag = __shfl_sync(kAllLanes, header.tag(), 0);
  return came && (sender >= e.peers || check_header(e, args, sender, header, tag, cursor.sequence));
}

// By all warps but the first. Every block reads all routes, so they can be wiped only by the next receive, while it
// waits. The spare slot of their ring keeps the sender away until this exchange has been answered.
AFD_DEVICE void wipe_previous_routes(const Endpoint& e, Cursor cursor, Divisor senders) {
  const Cursor previous = cursor.previous(e.shape.depth);
  const int crew = blocks() * (warps() - 1), each = max(crew / senders, 1);
  AFD_ROLLED for (int job = (warp() - 1) * blocks() + block(); job < each * e.peers; job += crew) {
    const Box box = e.inbox(job % senders, previous);
    const Header header = read_header(box.header);
    const uint32_t slots = header.belongs_to(previous.sequence) ? header.tokens() * e.shape.top_k : 0;
    AFD_ROLLED for (uint32_t i = job / senders * kWarpSlots + 4 * lane(); i < slots; i += each * kWarpSlots) {
      store_shared_words(box.experts + i, splat(kEmpty));
      store_shared_words(box.weights + i, splat(kEmpty));
    }
  }
}

// Copies a piece to the rows that the first `lanes` lanes name. A negative row is none, and the other lanes have none.
// `kAligned` says that the caller has checked `Part::aligned`.
template <int kAtOnce, bool kAligned = false, class Part>
AFD_DEVICE void scatter(const Layout& in, const Part& part, typename Part::Column column, int byte, int row, int lanes,
                        Cache cache) {
  if constexpr (Part::kHasScales) part.scatter_scales(column, row, lanes);
  if (kAligned || Part::aligned(in)) [[likely]] {
    AFD_ROLLED for (int first = 0; first < lanes; first += kAtOnce) {
      int rows[kAtOnce];
      AFD_UNROLLED for (int r = 0; r < kAtOnce; ++r) rows[r] = __shfl_sync(kAllLanes, row, first + r);
      AFD_UNROLLED for (int r = 0; r < kAtOnce; ++r) {
        if (rows[r] >= 0) part.write_vectors(in, column, rows[r], byte, cache);
      }
    }
  } else {
    AFD_ROLLED for (int r = 0; r < lanes; ++r) {
      const int to = __shfl_sync(kAllLanes, row, r);
      if (to >= 0) part.template write_vectors<false>(in, column, to, byte, cache);
    }
  }
}

}  // namespace afd::gpu
