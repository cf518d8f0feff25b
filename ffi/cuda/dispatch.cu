// Dispatch: checks each token's route, and writes routes and rows into the FFN ranks' boxes. It never waits.
#include "cuda/kernels.h"
#include "cuda/route.cuh"
#include "cuda/source.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// Warps that send headers and routes while the others send rows.
constexpr int kSpareWarps = 5;
// Each piece checks its route afresh, so narrower ones cost more than they save.
constexpr int kFewestVectors = 2;
// Quantizing is done in slivers while they fit in this many blocks.
constexpr int kSliverBlocks = 16, kFewestSlivers = 2, kMostSlivers = 6;
static_assert(kMostSlivers <= kMostWarps - kSpareWarps);  // or the tiling would widen them

AFD_DEVICE void send_route(const Endpoint& e, const DispatchArgs& args, Cursor cursor, int token, const Route& route,
                           uint32_t weight) {
  RankSet destinations = 0;
  AFD_ROLLED for (int f = 0; f < e.peers; ++f) {
    destinations |= RankSet{route.write(e, e.outbox(f, cursor), f, token, weight)} << f;
  }
  if (lane() == 0) args.ticket.destinations(token) = route.invalid_slots ? kInvalidRoute : destinations;
  if (lane() == __ffs(route.invalid_slots) - 1) report_route(e, cursor.sequence, token, route.id, args.ids.is_signed);
}

template <class Source, bool kSmall>
AFD_KERNEL dispatch_kernel(const Items items, const Divisor local_experts, const __grid_constant__ DispatchArgs args,
                           const __grid_constant__ Endpoint e) {
  const Turn turn(e, e.control->started);
  const Cursor cursor = turn.cursor;
  const uint64_t finished = finished_exchanges(e);
  // Asked only after a warp has issued its other loads.
  const auto may_send = [&] { return turn.working(e) && may_start(cursor.sequence, finished, e.shape.depth); };

  // Headers and routes go first, from the last warps, since the receivers sort while the rows are in flight.
  const int from_last = warps() - 1 - warp();
  if (from_last == 0 && block() == 0) {
    const int32_t tag = args.tag.value();
    if (turn.admits(e, may_send())) send_headers(e, cursor, Header::of(cursor.sequence, args.tokens, tag));
    if (lane() == 0) args.ticket.sequence() = cursor.sequence;
  }
  const int first_route = block() + (from_last ? from_last - 1 : warps() - 1) * blocks();
  AFD_ROLLED for (int token = first_route; token < args.tokens; token += warps() * blocks()) {
    const uint32_t weight = lane() < e.shape.top_k ? load4(args.weights + token * e.shape.top_k + lane()) : 0;
    const Route route(e, args.ids, local_experts, token);
    if (may_send()) send_route(e, args, cursor, token, route, weight);
  }

  const Span span = Span::of_block(args.tokens, items.span_tokens, kSmall ? 1 : waves_for(args.tokens, e.shape));
  const auto move = [&](int item) {
    const int offset = span.offset_of(item / items.per_visit), token = span.first + offset;
    if (!kSmall && offset >= span.count) return;
    const int byte = byte_of<Source::kVectors>(items, item);
    const Source source(e, args, token, byte, cache_for(kSmall));
    const Route route(e, args.ids, local_experts, token);
    auto piece = source.finish();
    if (kSmall) piece.avoid_empty_words();
    if (!may_send()) return;
    const size_t row = e.out.row_at(cursor, token, kSmall);
    AFD_ROLLED for (int f = 0; f < e.peers; ++f) {
      if (route.slots_at(f)) piece.write_box(e.out, e.mailboxes[f] + row, byte, kSmall);
    }
  };
  const auto find_flags = [&](int visit) {
    const int offset = span.offset_of(visit), token = pinned(span.first + offset);
    const int peers = pinned(visit >= 0 && offset < span.count && may_send() ? e.peers : 0);
    return [=, &e] {
      AFD_ROLLED for (int f = 0; f < peers; ++f) store_relaxed(e.outbox(f, cursor).flags + token, cursor.flag());
    };
  };
  // With flags it starts on a barrier, which also keeps the last routes from queueing behind the first rows.
  send_in_waves(span.waves, span.visits_per_wave, items, !kSmall, move, find_flags);
  turn.advance(e, e.control->started, may_send());
}

template <int kVectors, bool kSmall>
auto kernel_for(const Shape& shape, bool quantize) {
  return with_source<kVectors>(
      shape, quantize, []<class Source>(std::type_identity<Source>) { return dispatch_kernel<Source, kSmall>; });
}

auto kernel_for(const Shape& shape, bool quantize, bool small, int vectors) {
  if (!small) return kernel_for<kLargeVectors, false>(shape, quantize);
  if (vectors == kFewestVectors) return kernel_for<kFewestVectors, true>(shape, quantize);
  return kernel_for<kLargeVectors, true>(shape, quantize);
}

auto sliver_kernel(Dtype dtype) {
  return with_codec(dtype, []<class Codec>(Codec) { return dispatch_kernel<Sliver<Codec>, true>; });
}

}  // namespace

void dispatch(const Endpoint& e, const DispatchArgs& args, cudaStream_t stream) {
  const bool small = e.out.is_small(args.tokens);
  const int sliver_blocks = std::min(kSliverBlocks, e.blocks);
  const bool in_slivers = small && args.quantize && args.tokens * e.out.scales <= kMostSlivers * sliver_blocks;
  const int row_bytes = e.out.row_bytes * (in_slivers ? kStretch : 1);
  const int blocks = in_slivers ? blocks_for(args.tokens, row_bytes, sliver_blocks, kFewestSlivers * kWarpBytes)
                                : blocks_for(args.tokens, row_bytes, e.blocks);
  const Tiling tiling = Tiling::of({.tokens = args.tokens,
                                    .row_bytes = row_bytes,
                                    .blocks = blocks,
                                    .small = small,
                                    .spare_warps = std::min(kSpareWarps, 1 + ceil_div(args.tokens, blocks)),
                                    .fewest_vectors = in_slivers ? 1 : kFewestVectors});
  launch(in_slivers ? sliver_kernel(e.shape.dtype) : kernel_for(e.shape, args.quantize, small, tiling.vectors),
         dim3(tiling.spans, tiling.shares), tiling.warps, 0, stream, tiling.items, Divisor::of(e.local_experts), args,
         e);
}

void load_dispatch(const Shape& shape) {
  for (const int vectors : {kFewestVectors, kLargeVectors})
    for (const bool quantize : {false, shape.fp8})
      for (const bool small : {false, true}) load(kernel_for(shape, quantize, small, vectors));
  if (shape.fp8) load(sliver_kernel(shape.dtype));
}

}  // namespace afd::gpu
