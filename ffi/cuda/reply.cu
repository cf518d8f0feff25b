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

  // Entries are fetched ahead of need, so this may be past the list's end. It is never used then.
  AFD_DEVICE static Entry fetch(const Plan& plan, const Tiling& tiling, int visit) {
    const int64_t at = int64_t{blockIdx.x} * tiling.list_visits() + min(visit, tiling.list_visits() - 1);
    const uint2 term = lane() < plan.width ? load8(plan.terms + at * plan.width + lane()) : uint2{~0u, 0};
    return {bits_as<Plan::Visit>(load8(plan.visits + at)), bits_as<Plan::Term>(term)};
  }
};

// The expert layout's sum, in slot order. Eight vectors are in flight at a time, with no branch between them.
template <class Codec, int kVectors>
struct WeightedSum {
  static constexpr int kRows = 8 / kVectors;
  using Part = Piece<kVectors>;

  AFD_DEVICE static Part of(const Layout& out, const char* y, Plan::Term term, uint32_t slots, int index) {
    Sum<Codec, kVectors> sum;
    while (slots) {
      uint4 rows[kRows][kVectors];
      uint32_t ahead = slots;
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const bool live = ahead;
        const char* row = y + int64_t{__shfl_sync(kAllLanes, term.row, pop(ahead))} * out.row_bytes;
        for (int v = 0; v < kVectors; ++v)
          rows[r][v] = live && Part::byte(index, v) < out.row_bytes ? load_once(row + Part::byte(index, v)) : uint4{};
      }
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        if (slots) sum.add(rows[r], __shfl_sync(kAllLanes, term.weight, pop(slots)));
    }
    Part part{};
    for (int v = 0; v < kVectors; ++v) part.vectors[v] = sum.rounded(v);
    return part;
  }
};

// In the token layout the caller has done the sum.
template <int kVectors>
struct GivenSum {
  AFD_DEVICE static Piece<kVectors> of(const Layout& out, const char* y, Plan::Term term, uint32_t, int index) {
    return Piece<kVectors>::from_array(out, y, nullptr, __shfl_sync(kAllLanes, term.row, 0), index);
  }
};

template <class Answer>
AFD_KERNEL reply_kernel(const __grid_constant__ Endpoint e, const __grid_constant__ ReplyArgs args,
                        const __grid_constant__ Tiling tiling) {
  const Items items(tiling);
  const Turn turn(e, e.control->finished);
  const Cursor cursor = turn.cursor;
  const auto list = bits_as<Plan::List>(load16(args.plan.lists + blockIdx.x));
  Entry next = Entry::fetch(args.plan, tiling, items.visit(warp()));
  // The whole block agrees: only this call could fail the exchange meanwhile, and then every thread sees why.
  if (!turn.admits(e, list.sequence == cursor.sequence)) return;

  if (block() == 0 && warp() == warps() - 1) send_headers(e, cursor, Header::of(cursor.sequence, 0, 0));
  const auto move = [&](uint32_t item, uint32_t next_item) {
    const Entry entry = next;
    next = Entry::fetch(args.plan, tiling, items.visit(next_item));
    const uint32_t slots = __ballot_sync(kAllLanes, entry.term.row >= 0);
    if (!slots) return;
    const int index = items.piece(item);
    const auto part = Answer::of(e.out, args.y, entry.term, slots, index).for_sending();
    part.to_box(e.out, e.out.row(e.outbox(entry.visit.sender, cursor), entry.visit.token, entry.visit.small), index);
  };
  const auto flag = [&](int index) {
    const Plan::Visit visit = args.plan.visits[int64_t{blockIdx.x} * tiling.list_visits() + index];
    if (visit.token >= 0) store_relaxed(e.outbox(visit.sender, cursor).flags + visit.token, cursor.flag());
  };
  send_in_waves(list.waves, list.visits_per_wave, items, list.flagged, move, flag);
  turn.end(e, e.control->finished);
}

auto kernel_for(Dtype dtype, bool by_token, int vectors) {
  if (by_token)
    return vectors == 1   ? reply_kernel<GivenSum<1>>
           : vectors == 2 ? reply_kernel<GivenSum<2>>
                          : reply_kernel<GivenSum<4>>;
  return with_codec(dtype, [&]<class Codec>(Codec) {
    return vectors == 1 ? reply_kernel<WeightedSum<Codec, 1>> : reply_kernel<WeightedSum<Codec, 2>>;
  });
}

}  // namespace

void reply(const Endpoint& e, const ReplyArgs& args, cudaStream_t stream) {
  const bool flagged = !e.out.is_small(args.tokens);
  const Tiling tiling = Tiling::of({.tokens = e.peers * args.tokens,
                                    .row_bytes = e.out.row_bytes,
                                    .blocks = e.blocks,
                                    .whole_rows = flagged,
                                    .most_vectors = args.by_token ? 4 : 2,
                                    .spare_warps = flagged,
                                    .spans = receive_tiling(e, args.tokens).spans});
  launch(kernel_for(e.shape.dtype, args.by_token, tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps, 0,
         stream, e, args, tiling);
}

void load_reply(const Shape& shape) {
  for (const int vectors : {1, 2, 4})
    for (const bool by_token : {false, true}) load(kernel_for(shape.dtype, by_token, vectors));
}

}  // namespace afd::gpu
