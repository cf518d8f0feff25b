// Reply: sums each token's weighted rows, and writes the sum into its sender's box. It never waits.
#include "cuda/kernels.h"
#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// A token's entry in the plan, with one term in each lane.
struct Entry {
  Plan::Visit visit;
  Plan::Term term;

  // A warp's first entry is fetched ahead of need, so it may be past the list's end. It is never used then.
  AFD_DEVICE static Entry fetch(const Plan& plan, const Items& items, int item) {
    const uint32_t at = blockIdx.x * items.list_visits() + min(item / items.per_visit, items.list_visits() - 1);
    const uint2 term = lane() < plan.width ? load8(plan.terms + (at * plan.width + lane())) : uint2{~0u, 0};
    return {bits_as<Plan::Visit>(load8(plan.visits + at)), bits_as<Plan::Term>(term)};
  }
};

// The expert layout's sum, in slot order. The loads of several rows are issued together, with no branch between.
template <class Codec, int kPieceVectors>
struct WeightedSum {
  static constexpr int kVectors = kPieceVectors;
  static constexpr int kRows = kVectors == kLargeVectors ? 4 : 8;

  AFD_DEVICE static Piece<kVectors> of(const Layout& out, const char* column, Plan::Term term, int terms, int byte,
                                       Cache cache) {
    Sum<Codec, kVectors> sum;
    int first = 0;
    AFD_ROLLED do {
      Piece<kVectors> pieces[kRows];
      int rows[kRows];
      float weights[kRows];
      AFD_UNROLLED for (int r = 0; r < kRows; ++r) rows[r] = __shfl_sync(kAllLanes, term.row, first + r);
      AFD_UNROLLED for (int r = 0; r < kRows; ++r) {
        pieces[r].read_array(out, column, nullptr, rows[r], rows[r] < 0 ? out.row_bytes : byte, cache);
      }
      AFD_UNROLLED for (int r = 0; r < kRows; ++r) weights[r] = __shfl_sync(kAllLanes, term.weight, first + r);
      AFD_UNROLLED for (int r = 0; r < kRows; ++r) {
        sum.add(pieces[r].vectors, weights[r]);
        if (++first == terms) break;
      }
    }
    while (first < terms);
    return sum.rounded();  // whose NaNs have a clear sign bit, so none looks empty
  }
};

// In the token layout the caller has done the sum.
template <int kPieceVectors>
struct GivenSum {
  static constexpr int kVectors = kPieceVectors;

  AFD_DEVICE static Piece<kVectors> of(const Layout& out, const char* column, Plan::Term term, int, int byte,
                                       Cache cache) {
    Piece<kVectors> piece;
    piece.read_array(out, column, nullptr, __shfl_sync(kAllLanes, term.row, 0), byte, cache);
    piece.avoid_empty_words();
    return piece;
  }
};

// `kSmall` says that every sender must be small.
template <class Answer, bool kSmall>
AFD_KERNEL reply_kernel(const Items items, const __grid_constant__ ReplyArgs args, const __grid_constant__ Endpoint e) {
  let_next_kernel_start();  // a gateway's gather
  Entry entry = Entry::fetch(args.plan, items, warp());
  const auto list = bits_as<Plan::List>(load16(args.plan.lists + blockIdx.x));
  const Turn turn(e, e.control->finished);
  const Cursor cursor = turn.cursor;
  // The waves' barriers need the whole block to agree, even if the host closes the exchange between two warps' looks.
  const bool admitted = turn.admits(e, list.sequence == cursor.sequence);
  if (!(kSmall ? admitted : __syncthreads_and(admitted))) return;

  if (block() == 0 && warp() == warps() - 1) send_headers(e, cursor, Header::of(cursor.sequence, 0, 0));
  const bool flagged = !kSmall && list.flagged;
  const auto move = [&](int item) {
    if (item != warp()) entry = Entry::fetch(args.plan, items, item);
    if (const int terms = __popc(__ballot_sync(kAllLanes, entry.term.row >= 0))) {
      const int byte = byte_of<Answer::kVectors>(items, item);
      char* to = e.mailboxes[entry.visit.sender] + e.out.row_at(cursor, entry.visit.token, kSmall || entry.visit.small);
      Answer::of(e.out, pinned(args.y + byte), entry.term, terms, byte, cache_for(kSmall))
          .write_box(e.out, to, byte, kSmall);
    }
  };
  const auto find_flags = [&](int index) {
    const Plan::Visit visit = index < 0 ? Plan::Visit{-1} : args.plan.visits[blockIdx.x * items.list_visits() + index];
    uint64_t* flag = pinned(e.outbox(visit.sender, cursor).flags + visit.token);
    return [=] {
      if (visit.token >= 0) store_relaxed(flag, cursor.flag());
    };
  };
  send_in_waves(kSmall ? 1 : list.waves, list.visits_per_wave, items, flagged, move, find_flags);
  turn.advance(e, e.control->finished, true);
}

template <int kVectors, bool kSmall>
auto summing_kernel(Dtype dtype) {
  return with_codec(dtype, []<class Codec>(Codec) { return reply_kernel<WeightedSum<Codec, kVectors>, kSmall>; });
}

auto kernel_for(Dtype dtype, bool by_token, bool small, int vectors) {
  if (!small && by_token) return reply_kernel<GivenSum<kTokenVectors>, false>;
  if (!small) return summing_kernel<kLargeVectors, false>(dtype);
  return with_vectors(
      vectors, [&](auto v) { return by_token ? reply_kernel<GivenSum<v>, true> : summing_kernel<v, true>(dtype); });
}

}  // namespace

void reply(const Endpoint& e, const ReplyArgs& args, cudaStream_t stream) {
  const bool small = e.out.is_small(args.tokens);
  const Tiling tiling = Tiling::of({.tokens = e.peers * args.tokens,
                                    .row_bytes = e.out.row_bytes,
                                    .blocks = blocks_for(e.peers * args.tokens, e.out.row_bytes, e.blocks),
                                    .small = small,
                                    .spare_warps = !small,
                                    .spans = receive_tiling(e, args.tokens).spans,
                                    .fewest_vectors = args.by_token && !small ? kTokenVectors : 1});
  launch(kernel_for(e.shape.dtype, args.by_token, small, tiling.vectors), dim3(tiling.spans, tiling.shares),
         tiling.warps, 0, stream, tiling.items, args, e);
}

void load_reply(const Shape& shape) {
  for (const int vectors : {1, 2, 4})
    for (const bool by_token : {false, true})
      for (const bool small : {false, true}) load(kernel_for(shape.dtype, by_token, small, vectors));
}

}  // namespace afd::gpu
