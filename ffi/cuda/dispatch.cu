// Dispatch: checks each token's route, and writes routes and rows into the FFN ranks' boxes. It never waits.
#include "cuda/kernels.h"
#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// Warps that send headers and routes while the others send rows.
constexpr int kSpareWarps = 5;

// A token's route, with one slot in each lane.
struct Route {
  int64_t id;
  int owner;  // the slot's FFN rank, or -1
  uint32_t invalid_slots;

  AFD_DEVICE Route(const Endpoint& e, const Ids& ids, Divisor local_experts, int token) {
    const bool has_slot = lane() < e.shape.top_k;
    id = has_slot ? ids[token * e.shape.top_k + lane()] : -1;
    // Matched in 32 bits, so an id that is out of range must match no expert.
    const bool repeated =
        __popc(__match_any_sync(kAllLanes, ids.in_range(id, e.shape.num_experts) ? static_cast<int>(id) : -1)) > 1;
    invalid_slots = __ballot_sync(kAllLanes, has_slot && !valid_slot(ids, id, repeated, e.shape.num_experts));
    owner = id < 0 || invalid_slots ? -1 : static_cast<uint32_t>(id) / local_experts;
  }

  AFD_DEVICE uint32_t slots_at(int rank) const { return __ballot_sync(kAllLanes, owner == rank); }
};

// Every FFN rank gets a word for every slot, so it knows how many words to wait for.
AFD_DEVICE void send_route(const Endpoint& e, const DispatchArgs& args, Cursor cursor, int token, const Route& route,
                           uint32_t weight) {
  const int slot = token * e.shape.top_k + lane();
  RankSet destinations = 0;
  AFD_ROLLED for (int f = 0; f < e.peers; ++f) {
    const uint32_t here = route.slots_at(f);
    const int before = __popc(here & ((1u << lane()) - 1));
    const uint32_t word = route.owner == f ? route_word(static_cast<int>(route.id) - f * e.local_experts, before)
                                           : route_word(-1, __popc(here) + lane() - before);
    if (lane() < e.shape.top_k) {
      const Box box = e.outbox(f, cursor);
      store_relaxed(box.experts + slot, word);  // relaxed: each word marks its own arrival
      // No word may be sent that its receiver does not wait for: it could land after that word has been wiped.
      if (route.owner == f) store_relaxed(box.weights + slot, never_empty(weight));
    }
    destinations |= RankSet{here != 0} << f;
  }
  if (lane() == 0) args.ticket.destinations(token) = route.invalid_slots ? kInvalidRoute : destinations;
  if (lane() == __ffs(route.invalid_slots) - 1) report_route(e, cursor.sequence, token, route.id, args.ids.is_signed);
}

// A piece of x that travels as it is.
template <int kPieceVectors, bool kFp8>
struct Verbatim {
  static constexpr int kVectors = kPieceVectors;
  Piece<kVectors, kFp8> piece;

  AFD_DEVICE Verbatim(const Endpoint& e, const DispatchArgs& args, int token, int byte, Cache cache) {
    piece.read_array(e.out, args.x + byte, args.scales, token, byte, cache);
  }
  AFD_DEVICE Piece<kVectors, kFp8> finish() const { return piece; }
};

// A piece of x that travels as FP8. A lane has 16 columns for each vector that it sends, so 8 lanes share a scale.
template <class Codec, int kPieceVectors>
struct Quantized {
  static constexpr int kVectors = kPieceVectors;
  static constexpr int kLoads = 4 / Codec::kPerWord;
  static constexpr int kLanesPerScale = kScaleColumns / 16;
  uint4 raw[kVectors][kLoads] = {};

  AFD_DEVICE Quantized(const Endpoint& e, const DispatchArgs& args, int64_t token, int byte, Cache) {
    const int row_bytes = e.shape.hidden * kLoads;
    for (int v = 0; v < kVectors; ++v)
      for (int i = 0; i < kLoads; ++i)
        if (const int at = (byte + v * kWarpBytes) * kLoads + 16 * i; at < row_bytes)
          raw[v][i] = load16(args.x + token * row_bytes + at);
  }

  AFD_DEVICE float column(int v, int c) const {
    const int word = c / Codec::kPerWord;
    const uint4 from = raw[v][word / 4];
    const uint32_t words[4] = {from.x, from.y, from.z, from.w};
    return Quantizer::infinity_to_nan(Codec::unpack(words[word % 4], c % Codec::kPerWord));
  }

  AFD_DEVICE Piece<kVectors, true> finish() const {
    Piece<kVectors, true> piece{};
    AFD_UNROLLED
    for (int v = 0; v < kVectors; ++v) {
      float halves[2] = {};
      AFD_UNROLLED for (int c = 0; c < 16; ++c) halves[c % 2] = Quantizer::larger(halves[c % 2], column(v, c));
      float largest = fmaxf(halves[0], halves[1]);
      for (int step = 1; step < kLanesPerScale; step *= 2)
        largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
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

  if (!kSmall) __syncthreads();  // or the last routes would queue behind the first rows

  const Span span = Span::of_block(args.tokens, items.span_tokens, kSmall ? 1 : waves_for(args.tokens, e.shape));
  const auto move = [&](int item, int) {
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
  const auto flag = [&](int visit) {
    const int offset = span.offset_of(visit);
    if (offset >= span.count || !may_send()) return;
    AFD_ROLLED for (int f = 0; f < e.peers; ++f)
        store_relaxed(e.outbox(f, cursor).flags + span.first + offset, cursor.flag());
  };
  send_in_waves(span.waves, span.visits_per_wave, items, !kSmall, move, flag);
  turn.advance(e, e.control->started, may_send());
}

template <int kVectors, bool kSmall>
auto kernel_for(const Shape& shape, bool quantize) {
  if (quantize)
    return with_codec(shape.dtype,
                      []<class Codec>(Codec) { return dispatch_kernel<Quantized<Codec, kVectors>, kSmall>; });
  return shape.fp8 ? dispatch_kernel<Verbatim<kVectors, true>, kSmall>
                   : dispatch_kernel<Verbatim<kVectors, false>, kSmall>;
}

auto kernel_for(const Shape& shape, bool quantize, bool small, int vectors) {
  if (!small) return kernel_for<kLargeVectors, false>(shape, quantize);
  return with_vectors(vectors, [&](auto v) { return kernel_for<v, true>(shape, quantize); });
}

}  // namespace

void dispatch(const Endpoint& e, const DispatchArgs& args, cudaStream_t stream) {
  const bool small = e.out.is_small(args.tokens);
  const Tiling tiling = Tiling::of({.tokens = args.tokens,
                                    .row_bytes = e.out.row_bytes,
                                    .blocks = e.blocks,
                                    .small = small,
                                    .spare_warps = std::min(kSpareWarps, 1 + ceil_div(args.tokens, e.blocks))});
  launch(kernel_for(e.shape, args.quantize, small, tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps, 0,
         stream, tiling.items, Divisor::of(e.local_experts), args, e);
}

void load_dispatch(const Shape& shape) {
  for (const int vectors : {1, 2, 4})
    for (const bool quantize : {false, shape.fp8})
      for (const bool small : {false, true}) load(kernel_for(shape, quantize, small, vectors));
}

}  // namespace afd::gpu
