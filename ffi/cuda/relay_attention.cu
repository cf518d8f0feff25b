// The attention side across hosts. Send packs each wire's tokens into a parcel, and collect sums those that come back.
#include "cuda/relay.cuh"
#include "cuda/route.cuh"
#include "cuda/source.cuh"

namespace afd::gpu {
namespace {

// The tokens of one tile that take a wire. A tile has at least a thread for each token.
struct Manifest {
  int32_t tokens[kMostThreads];
  int32_t counts[kMostWarps];

  // By the whole block. Gives how many there are, and this thread's place among them.
  AFD_DEVICE int make(int token, bool goes, int& place) {
    const uint32_t going = __ballot_sync(kAllLanes, goes);
    if (lane() == 0) counts[warp()] = __popc(going);
    __syncthreads();  // and every warp is done with the last tile's tokens
    const int count = lane() < warps() ? counts[lane()] : 0;
    place = __reduce_add_sync(kAllLanes, lane() < warp() ? count : 0) + __popc(going & ((1u << lane()) - 1));
    if (goes) tokens[place] = token;
    __syncthreads();
    return __reduce_add_sync(kAllLanes, count);
  }
};

// By the whole block: packs those of the tokens from `first` to `end` that take wire `w`, after `records` others.
// Gives how many there are. Every block checks all routes for itself, and so knows where its own records go.
template <class Source>
AFD_DEVICE int pack_tile(const Endpoint& e, const DispatchArgs& args, const Pieces& pieces, Divisor local_experts,
                         const Parcels& out, int w, const Wire& wire, Cursor cursor, uint32_t first, uint32_t end,
                         int records) {
  __shared__ Manifest manifest;
  // A warp checks a route three times as fast as a thread, so each takes one if there are that few.
  const bool by_warp = end - first <= kMostWarps;
  const uint32_t token = first + (by_warp ? warp() : threadIdx.x);
  int64_t id;
  RankSet destinations = 0;
  if (token < end) {
    destinations = by_warp ? Route(e, args.ids, local_experts, token).destinations(id)
                           : destinations_of(args.ids, token, e.shape, id);
  }
  const bool has_token = token < end && !(by_warp && lane()), goes = has_token && wire.carries(destinations);
  if (blockIdx.x == 0 && w == 0 && has_token) {
    args.ticket.destinations(token) = destinations;
    if (destinations == kInvalidRoute) report_route(e, cursor.sequence, token, id, args.ids.is_signed);
  }
  int place;
  const int count = manifest.make(token, goes, place);
  if (blockIdx.x == 0 && goes) wire.ledger(e.shape, cursor).record_of(token) = records + place;

  pieces.deal(0, count, kMostWarps, [&](int index, int byte) {
    const int going = manifest.tokens[index], slot = going * e.shape.top_k + lane();
    char* record = out.record(wire.out, cursor, records + index);
    const Source source(e, args, going, byte, Cache::kKeep);
    if (byte < kWarpBytes && lane() < e.shape.top_k) {
      out.ids(record)[lane()] = args.ids[slot];
      out.weights(record)[lane()] = args.weights[slot];
    }
    source.finish().write_box(e.out, record, byte, true);
  });
  return count;
}

template <class Source>
AFD_KERNEL send_kernel(const Pieces pieces, const Divisor local_experts, const __grid_constant__ Relay relay,
                       const __grid_constant__ DispatchArgs args, const __grid_constant__ Endpoint e) {
  const Turn turn(e, e.control->started);
  const Cursor cursor = turn.cursor;
  const Wire* wires = fetch_wires(e, relay);
  const bool in_order = may_start(cursor.sequence, finished_exchanges(e), e.shape.depth);
  if (!turn.advance(e, e.control->started, turn.admits(e, in_order))) return;
  const bool is_clerk = blockIdx.x == 0 && threadIdx.x == blockDim.x - 1;
  if (is_clerk && blockIdx.y == 0) args.ticket.sequence() = cursor.sequence;

  AFD_ROLLED for (int w = blockIdx.y; w < relay.wires; w += gridDim.y) {
    const Wire& wire = wires[w];
    if (is_clerk) *relay.out.header(wire.out, cursor) = Header::of(cursor.sequence, args.tokens, args.tag.value());
    const Waves waves(relay, wire, args.tokens);
    int records = 0;
    AFD_ROLLED for (int wave = 0; wave < waves.count; ++wave) {
      const uint32_t end = waves.start(wave + 1);
      AFD_ROLLED for (uint32_t first = waves.start(wave); first < end; first += blockDim.x) {
        records += pack_tile<Source>(e, args, pieces, local_experts, relay.out, w, wire, cursor, first, end, records);
      }
      waves.ring(e, w, wire, cursor, wave, records, true);
    }
    if (is_clerk) wire.ledger(e.shape, cursor).records() = records;
  }
}

// One crew serves all wires.
template <class Codec>
AFD_KERNEL collect_kernel(const Pieces pieces, const __grid_constant__ Relay relay,
                          const __grid_constant__ CombineArgs args, const __grid_constant__ Endpoint e) {
  __shared__ Arrivals arrivals;
  const Turn turn(e, e.control->finished);
  const Cursor cursor = turn.cursor;
  const Wire* wires = fetch_wires(e, relay);
  arrivals.clear();
  const bool well = turn.advance(e, e.control->finished, turn.admits(e, args.ticket.sequence() == cursor.sequence));

  AFD_ROLLED for (int w = lane(); well && warp() == Arrivals::kMovers && w < relay.wires; w += kLanes) {  // rule 2
    const uint64_t sent = wires[w].ledger(e.shape, cursor).records();
    const auto suits = [&](Mark mark) { return check_wire(e, wires[w], cursor.sequence, mark.suits(sent)); };
    Mark mark;
    arrivals.follow(e, w, wires[w], wires[w].members, cursor, mark, suits);
  }

  pieces.deal(0, args.tokens, Arrivals::kMovers, [&](int token, int byte) {
    using Part = Piece<kLargeVectors>;
    const RankSet destinations = well ? args.ticket.destinations(token) : kInvalidRoute;
    bool came = destinations != kInvalidRoute;
    // A lane waits for the token's record on each of two wires, if it took them.
    const auto wait_for_record = [&](int w) -> uint64_t {
      if (w >= relay.wires || !wires[w].carries(destinations)) return 0;
      const uint32_t index = wires[w].ledger(e.shape, cursor).record_of(token);
      came &= index < arrivals.beyond(w, index);
      return reinterpret_cast<uint64_t>(relay.in.record(wires[w].in, cursor, index));
    };
    const uint64_t low = wait_for_record(lane()), high = wait_for_record(kLanes + lane());
    __syncwarp();  // passes each lane's acquire on to the others
    Part sum = Part::filled(kAllOnes);
    if (__all_sync(kAllLanes, came)) {
      const RankSet taken = __ballot_sync(kAllLanes, low != 0) | RankSet{__ballot_sync(kAllLanes, high != 0)} << kLanes;
      const auto row_of = [&](int w) {
        return reinterpret_cast<char*>(__shfl_sync(kAllLanes, w < kLanes ? low : high, w));
      };
      sum = sum_rows<Codec>(e.in, taken, byte, row_of, [](int, char*, Part&) {}, [](char*) {});
    }
    sum.write_array(e.in, {args.y + byte}, token, byte, Cache::kKeep);
  });
}

auto send_kernel_for(const Shape& shape, bool quantize) {
  return with_source<kLargeVectors>(shape, quantize,
                                    []<class Source>(std::type_identity<Source>) { return send_kernel<Source>; });
}

auto collect_kernel_for(Dtype dtype) {
  return with_codec(dtype, []<class Codec>(Codec) { return collect_kernel<Codec>; });
}

}  // namespace

void send(const Endpoint& e, const Relay& relay, const DispatchArgs& args, cudaStream_t stream) {
  const Pieces pieces = Pieces::of(e.out);
  launch(send_kernel_for(e.shape, args.quantize), pieces.writers(e, relay, args.tokens), kMostWarps, 0, stream, pieces,
         Divisor::of(e.local_experts), relay, args, e);
}

void collect(const Endpoint& e, const Relay& relay, const CombineArgs& args, cudaStream_t stream) {
  const Pieces pieces = Pieces::of(e.in);
  launch(collect_kernel_for(e.shape.dtype), pieces.readers(e, 1, args.tokens), kMostWarps, 0, stream, pieces, relay,
         args, e);
}

void load_send_and_collect(const Shape& shape) {
  for (const bool quantize : {false, shape.fp8}) load(send_kernel_for(shape, quantize));
  load(collect_kernel_for(shape.dtype));
}

}  // namespace afd::gpu
