// A gateway stands in for attention ranks before the FFN ranks of its host. Spread fills their boxes from its parcels,
// as dispatch would, and gather sums their replies into parcels, as combine would.
#include "cuda/relay.cuh"
#include "cuda/route.cuh"

namespace afd::gpu {
namespace {

// What a block of spread keeps in shared memory.
struct Desk {
  Arrivals arrivals;
  char* windows[kMaxRanks];

  AFD_DEVICE char* mailbox(const Endpoint& e, const Wire& wire, int member) const {
    return windows[member] + e.in.mailbox_at(wire.peer);
  }
};

// By the lookout. It checks the parcel, and without its headers no member reads a row. So the movers need only stay in
// bounds.
AFD_DEVICE void watch_parcel(const Endpoint& e, const ReceiveArgs& args, const Parcels& in, int w, const Wire& wire,
                             bool is_last_wire, Cursor cursor, Desk& desk) {
  Mark mark;
  const auto fits = [&](Mark mark) { return mark.records() <= args.tokens; };
  if (!desk.arrivals.follow(e, w, wire, RankSet{1} << wire.peer, cursor, mark, fits)) return;
  // Only once this block will soon end. Otherwise, on a shared GPU, the waiting blocks of both kernels could keep a
  // sender's out, and receive could blame its long wait on a sender that has sent all and closed.
  if (is_last_wire && e.in.is_small(mark.records())) let_next_kernel_start();
  if (blockIdx.x != 0) return;
  const Header header = read_header(in.header(wire.in, cursor));
  if (!check_parcel(e, args, wire, header, mark.records(), cursor.sequence)) return;
  wire.ledger(e.shape, cursor).records() = mark.records();
  const auto onward = bits_as<ulonglong2>(Header::of(cursor.sequence, mark.records(), header.tag()));
  AFD_ROLLED for (RankSet rest = wire.members; rest;)
      store_shared_pair(e.in.box(desk.mailbox(e, wire, pop(rest)), cursor).header, onward);
}

template <bool kFp8>
AFD_KERNEL spread_kernel(const Pieces pieces, const Divisor local_experts, const __grid_constant__ Relay relay,
                         const __grid_constant__ ReceiveArgs args, const __grid_constant__ Endpoint e) {
  __shared__ Desk desk;
  const Turn turn(e, e.control->started);  // receive advances it
  const Cursor cursor = turn.cursor;
  const Wire* wires = fetch_wires(e, relay);
  if (const uint32_t f = threadIdx.x - kMaxRanks; f < e.shape.ffn)
    desk.windows[f] = e.control->switchboard.ffn_windows[f];
  desk.arrivals.clear();
  if (!__syncthreads_and(turn.admits(e, may_start(cursor.sequence, finished_exchanges(e), e.shape.depth)))) return;
  // No row can be placed until it is known whether the parcel is small.
  const bool surely_small = e.in.is_small(args.tokens);
  const int undecided = surely_small ? 0 : e.in.small_tokens;

  AFD_ROLLED for (int w = blockIdx.y; w < relay.wires; w += gridDim.y) {
    const Wire& wire = wires[w];
    const bool is_last_wire = w + gridDim.y >= relay.wires;
    if (threadIdx.x == Arrivals::kMovers * kLanes) watch_parcel(e, args, relay.in, w, wire, is_last_wire, cursor, desk);
    int end = args.tokens;
    pieces.deal(0, end, Arrivals::kMovers, [&](int index, int byte) {
      const int arrived = desk.arrivals.beyond(w, max(index, undecided));
      if (index >= arrived) return void(end = arrived);
      const bool small = e.in.is_small(arrived);
      char* record = relay.in.record(wire.in, cursor, index);
      Piece<kLargeVectors, kFp8> piece{};
      piece.read_box(e.in, record, byte);
      const bool has_route = byte < kWarpBytes;
      const uint32_t weight = has_route && lane() < e.shape.top_k ? load4(relay.in.weights(record) + lane()) : 0;
      const Route route(e, {relay.in.ids(record), 4, true}, local_experts, 0);
      if (!check_wire(e, wire, cursor.sequence, !route.invalid_slots)) return;  // the members then wait for its route
      if (small) piece.avoid_empty_words();
      RankSet destinations = 0;
      AFD_ROLLED for (RankSet rest = wire.members; rest;) {
        const int f = pop(rest);
        char* mailbox = desk.mailbox(e, wire, f);
        if (has_route) route.write(e, e.in.box(mailbox, cursor), f, index, weight);
        if (!route.slots_at(f)) continue;
        piece.write_box(e.in, mailbox + e.in.row_at(cursor, index, small), byte, small);
        destinations |= RankSet{1} << f;
      }
      if (byte == 0) wire.ledger(e.shape, cursor).destinations(index) = destinations;
    });
    if (surely_small && is_last_wire) return;
    __syncthreads();
    const int records = desk.arrivals.beyond(w, Arrivals::kAll);
    if (e.in.is_small(records) || warp() != 0) continue;
    fence_system();  // releases the block's rows, which the barrier has ordered before it
    AFD_ROLLED for (int index = blockIdx.x + lane() * gridDim.x; index < records; index += kLanes * gridDim.x) {
      AFD_ROLLED for (RankSet rest = wire.members; rest;)
          store_relaxed(e.in.box(desk.mailbox(e, wire, pop(rest)), cursor).flags + index, cursor.flag());
    }
  }
}

template <class Codec>
AFD_KERNEL gather_kernel(const Pieces pieces, const __grid_constant__ Relay relay, const __grid_constant__ Endpoint e) {
  using Part = Piece<kLargeVectors>;
  const EndsInOrder after_reply;
  const Turn turn(e, e.control->gathered);
  const Cursor cursor = turn.cursor;
  const Wire* wires = fetch_wires(e, relay);
  // If reply was out of order, it fails the exchange, and its header never comes.
  if (!turn.advance(e, e.control->gathered, turn.working(e))) return;

  AFD_ROLLED for (int w = blockIdx.y; w < relay.wires; w += gridDim.y) {
    const Wire& wire = wires[w];
    const Ledger ledger = wire.ledger(e.shape, cursor);
    const uint32_t records = ledger.records();
    const bool small = e.out.is_small(records);
    const auto box_of = [&](int f) { return e.out.box(wire.replies_of(f, e.out), cursor); };
    bool well = true;
    const auto wait_for = [&](int f, auto arrived) { well = well && wait(e, e.shape.attention + f, cursor, arrived); };
    if (const int f = threadIdx.x; f < e.shape.ffn && wire.members >> f & 1)  // rule 2
      wait_for(f, [&] { return read_header(box_of(f).header).belongs_to(cursor.sequence); });
    if (!__syncthreads_and(well)) return;

    const auto sum = [&](int index, int byte) {
      const auto row_of = [&](int f) {
        // Acquire: pairs with the fence in `send_in_waves`, and makes the row visible.
        if (!small) wait_for(f, [&] { return load_acquire(box_of(f).flags + index) == cursor.flag(); });
        return wire.replies_of(f, e.out) + e.out.row_at(cursor, index, small);
      };
      const auto settle = [&](int f, char* row, Part& part) {
        if (small && !part.arrived()) wait_for(f, [&] { return part.read_box(e.out, row, byte), part.arrived(); });
      };
      const auto leave = [&](char* row) { Part::leave_box(e.out, row, byte, small); };
      sum_rows<Codec>(e.out, ledger.destinations(index), byte, row_of, settle, leave)
          .write_box(e.out, relay.out.record(wire.out, cursor, index), byte, true);
    };
    const Waves waves(relay, wire, records);
    AFD_ROLLED for (int wave = 0; wave < waves.count; ++wave) {
      const int end = waves.start(wave + 1);
      pieces.deal(waves.start(wave), end, kMostWarps, sum);
      waves.ring(e, w, wire, cursor, wave, end, well);
    }
  }
}

auto spread_kernel_for(const Shape& shape) { return shape.fp8 ? spread_kernel<true> : spread_kernel<false>; }

auto gather_kernel_for(Dtype dtype) {
  return with_codec(dtype, []<class Codec>(Codec) { return gather_kernel<Codec>; });
}

}  // namespace

void spread(const Endpoint& e, const Relay& relay, const ReceiveArgs& args, cudaStream_t stream) {
  const Pieces pieces = Pieces::of(e.in);
  launch(spread_kernel_for(e.shape), pieces.readers(e, relay.wires, args.tokens), kMostWarps, 0, stream, pieces,
         Divisor::of(e.local_experts), relay, args, e);
}

void gather(const Endpoint& e, const Relay& relay, int tokens, Queue queue) {
  const Pieces pieces = Pieces::of(e.out);
  launch(gather_kernel_for(e.shape.dtype), pieces.writers(e, relay, tokens), kMostWarps, 0, queue, pieces, relay, e);
}

bool kernels_can_overlap() {
  cudaFuncAttributes kernel;
  check(cudaFuncGetAttributes(&kernel, spread_kernel<false>), "describe a kernel");
  return kernel.ptxVersion >= 90;
}

void load_spread_and_gather(const Shape& shape) {
  load(spread_kernel_for(shape));
  load(gather_kernel_for(shape.dtype));
}

}  // namespace afd::gpu
