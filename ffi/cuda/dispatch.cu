// Dispatch: checks each token's route, and writes routes and rows into the FFN ranks' boxes. It never waits.
#include "cuda/kernels.h"
#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// Warps that send headers and routes while the others send rows.
constexpr int kSpareWarps = 8;

// A token's route, with one slot in each lane.
struct Route {
  int64_t id;
  int owner;  // the slot's FFN rank, or -1
  uint32_t invalid_slots;
  RankSet destinations;

  AFD_DEVICE Route(const Endpoint& e, const Ids& ids, int64_t token) {
    const bool has_slot = lane() < e.shape.top_k;
    id = has_slot ? ids[token * e.shape.top_k + lane()] : -1;
    const bool repeated = __popc(__match_any_sync(kAllLanes, static_cast<uint32_t>(id))) > 1;
    invalid_slots = __ballot_sync(kAllLanes, has_slot && !valid_slot(ids, id, repeated, e.shape.num_experts));
    owner = id < 0 || invalid_slots ? -1 : static_cast<int>(id) / e.local_experts;
    const RankSet bit = owner < 0 ? 0 : RankSet{1} << owner;
    destinations = __reduce_or_sync(kAllLanes, static_cast<uint32_t>(bit));
    if (e.peers > 32) destinations |= RankSet{__reduce_or_sync(kAllLanes, static_cast<uint32_t>(bit >> 32))} << 32;
  }
};

// Every FFN rank gets every slot, so it knows how many words to wait for.
AFD_DEVICE void send_route(const Endpoint& e, const DispatchArgs& args, Cursor cursor, int token, const Route& route,
                           uint32_t weight) {
  if (lane() == 0) args.ticket.destinations(token) = route.invalid_slots ? kInvalidRoute : route.destinations;
  if (lane() == __ffs(route.invalid_slots) - 1) report_route(e, {cursor.sequence, route.id, token, args.ids.is_signed});
  const bool first = __ffs(__match_any_sync(kAllLanes, route.owner)) - 1 == lane();
  if (lane() >= e.shape.top_k) return;
  const int64_t slot = int64_t{token} * e.shape.top_k + lane();
  for (int f = 0; f < e.peers; ++f) {
    const Box box = e.outbox(f, cursor);
    // Relaxed: each word marks its own arrival.
    store_relaxed(box.experts + slot,
                  route.owner == f ? route_word(route.id - f * e.local_experts, first) : kElsewhere);
    store_relaxed(box.weights + slot, never_empty(weight));
  }
}

// A piece of x that travels as it is.
template <int kVectors>
struct Verbatim {
  Piece<kVectors> piece;

  AFD_DEVICE Verbatim(const Endpoint& e, const DispatchArgs& args, int token, int index)
      : piece(Piece<kVectors>::from_array(e.out, args.x, args.scales, token, index)) {}
  AFD_DEVICE Piece<kVectors> finish() const { return piece; }
};

// A piece of x that travels as FP8. A lane has 16 columns for each vector that it sends, so 8 lanes share a scale.
template <class Codec, int kVectors>
struct Quantized {
  static constexpr int kLoads = 4 / Codec::kPerWord;
  static constexpr int kLanesPerScale = kScaleColumns / 16;
  uint4 raw[kVectors][kLoads] = {};

  AFD_DEVICE Quantized(const Endpoint& e, const DispatchArgs& args, int64_t token, int index) {
    const int row_bytes = e.shape.row_bytes();
    for (int v = 0; v < kVectors; ++v)
      for (int i = 0; i < kLoads; ++i)
        if (const int at = Piece<kVectors>::byte(index, v) * kLoads + 16 * i; at < row_bytes)
          raw[v][i] = load16(args.x + token * row_bytes + at);
  }

  AFD_DEVICE float column(int v, int c) const {
    const int word = c / Codec::kPerWord;
    const uint4 from = raw[v][word / 4];
    const uint32_t words[4] = {from.x, from.y, from.z, from.w};
    return Codec::unpack(words[word % 4], c % Codec::kPerWord);
  }

  AFD_DEVICE Piece<kVectors> finish() const {
    Piece<kVectors> piece{};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      uint32_t largest = 0;
#pragma unroll
      for (int c = 0; c < 16; ++c) largest = max(largest, Quantizer::finite_magnitude(column(v, c)));
      for (int step = 1; step < kLanesPerScale; step *= 2)
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, step));
      const Quantizer quantizer = Quantizer::for_largest(largest);
      const auto word = [&](int c) {
        return quantizer.pack(column(v, c), column(v, c + 1)) | quantizer.pack(column(v, c + 2), column(v, c + 3))
                                                                    << 16;
      };
      piece.vectors[v] = {word(0), word(4), word(8), word(12)};
      const float scale = __shfl_sync(kAllLanes, quantizer.scale, lane() % 4 * kLanesPerScale);
      if (lane() / 4 == v) piece.scale = bits_as<uint32_t>(scale);
    }
    return piece;
  }
};

template <class Source>
AFD_KERNEL dispatch_kernel(const __grid_constant__ Endpoint e, const __grid_constant__ DispatchArgs args,
                           const __grid_constant__ Tiling tiling) {
  const Turn turn(e, e.control->started);
  const Cursor cursor = turn.cursor;
  const uint64_t finished = finished_exchanges(e);
  // Asked only after a warp has issued its other loads.
  const auto may_send = [&] { return turn.working(e) && may_start(cursor.sequence, finished, e.shape.depth); };

  // Headers and routes go first, from the last warps, since the receivers plan while the rows are in flight.
  const int from_last = warps() - 1 - warp();
  if (from_last == 0 && block() == 0) {
    const int32_t tag = args.tag.value();
    if (turn.admits(e, may_send())) send_headers(e, cursor, Header::of(cursor.sequence, args.tokens, tag));
    if (lane() == 0) args.ticket.sequence() = cursor.sequence;
  }
  for (int token = block() + (from_last ? from_last - 1 : warps() - 1) * blocks(); token < args.tokens;
       token += warps() * blocks()) {
    const uint32_t weight = lane() < e.shape.top_k ? load4(args.weights + int64_t{token} * e.shape.top_k + lane()) : 0;
    const Route route(e, args.ids, token);
    if (may_send()) send_route(e, args, cursor, token, route, weight);
  }

  const bool small = e.out.is_small(args.tokens);
  const Span span = Span::of_block(args.tokens, tiling.span_tokens, waves_for(args.tokens, e.shape));
  const Items items(tiling);
  const auto move = [&](uint32_t item, uint32_t) {
    const int offset = span.offset_of(items.visit(item)), token = span.first + offset, index = items.piece(item);
    if (offset >= span.count) return;
    const Source source(e, args, token, index);
    RankSet destinations = Route(e, args.ids, token).destinations;
    const auto piece = source.finish().for_sending();
    if (!may_send()) return;
    while (destinations) piece.to_box(e.out, e.out.row(e.outbox(pop(destinations), cursor), token, small), index);
  };
  const auto flag = [&](int visit) {
    const int offset = span.offset_of(visit);
    if (offset >= span.count || !may_send()) return;
    for (int f = 0; f < e.peers; ++f) store_relaxed(e.outbox(f, cursor).flags + span.first + offset, cursor.flag());
  };
  send_in_waves(span.waves, span.visits_per_wave, items, !small, move, flag);
  turn.end(e, e.control->started);
}

constexpr int most_vectors(bool quantize) { return quantize ? 2 : 4; }

auto kernel_for(Dtype dtype, bool quantize, int vectors) {
  if (quantize) {
    return with_codec(dtype, [&]<class Codec>(Codec) {
      return vectors == 1 ? dispatch_kernel<Quantized<Codec, 1>> : dispatch_kernel<Quantized<Codec, 2>>;
    });
  }
  return vectors == 1   ? dispatch_kernel<Verbatim<1>>
         : vectors == 2 ? dispatch_kernel<Verbatim<2>>
                        : dispatch_kernel<Verbatim<4>>;
}

}  // namespace

void dispatch(const Endpoint& e, const DispatchArgs& args, cudaStream_t stream) {
  const Tiling tiling = Tiling::of({.tokens = args.tokens,
                                    .row_bytes = e.out.row_bytes,
                                    .blocks = e.blocks,
                                    .whole_rows = !e.out.is_small(args.tokens),
                                    .most_vectors = most_vectors(args.quantize),
                                    .spare_warps = std::min(kSpareWarps, 1 + ceil_div(args.tokens, e.blocks))});
  launch(kernel_for(e.shape.dtype, args.quantize, tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps, 0,
         stream, e, args, tiling);
}

void load_dispatch(const Shape& shape) {
  for (const int vectors : {1, 2, 4})
    for (const bool quantize : {false, shape.fp8}) load(kernel_for(shape.dtype, quantize, vectors));
}

}  // namespace afd::gpu
