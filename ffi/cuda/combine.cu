// Combine: waits for every FFN rank, and sums each token's replies in rank order.
#include "cuda/kernels.h"
#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

template <class Codec, int kVectors>
class Combiner {
 public:
  using Part = Piece<kVectors>;
  static constexpr int kRows = 4 / kVectors;  // in flight at a time

  AFD_DEVICE Combiner(const Endpoint& e, Cursor cursor, bool small, Patience& patience)
      : e_(e), cursor_(cursor), small_(small), patience_(patience) {}

  // A reply that never comes reads as NaN, so there are no partial sums.
  AFD_DEVICE Part sum(int token, int index, RankSet senders) {
    if (!small_ && !wait_for_flags(token, senders)) return Part::filled(kAllOnes);
    Sum<Codec, kVectors> sum;
    while (senders) {
      Part parts[kRows];
      fetch(token, index, senders, parts);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (!senders) break;
        char* from = row(pop(senders), token);
        sum.add(parts[r].vectors, 1);
        if (small_) Part::rearm(e_.in, from, index);
      }
    }
    Part part{};
    for (int v = 0; v < kVectors; ++v) part.vectors[v] = sum.rounded(v);
    return part;
  }

 private:
  AFD_DEVICE char* row(int sender, int token) const { return e_.in.row(e_.inbox(sender, cursor_), token, small_); }

  AFD_DEVICE bool wait_for_flags(int token, RankSet senders) {
    for (int f = lane(); f < e_.peers; f += kLanes)
      if (senders >> f & 1) patience_.wait_for_flag(e_, f, cursor_, token);
    __syncwarp();  // passes each lane's acquire on to the others
    return !__any_sync(kAllLanes, patience_.gave_up());
  }

  // The parts from the first few senders. All are asked for again together, so the last to come costs one trip.
  AFD_DEVICE void fetch(int token, int index, RankSet senders, Part (&parts)[kRows]) {
    int late;
    do {
      RankSet rest = senders;
#pragma unroll
      for (int r = 0; r < kRows; ++r) parts[r] = rest ? Part::from_box(e_.in, row(pop(rest), token), index) : Part{};
      if (!small_) return;
      late = -1;
      rest = senders;
#pragma unroll
      for (int r = 0; r < kRows; ++r)
        if (const int sender = pop(rest); late < 0 && !parts[r].arrived()) late = sender;
    } while (late >= 0 && patience_.keep_waiting(e_, late, cursor_.sequence));
    patience_.rest();
  }

  const Endpoint& e_;
  const Cursor cursor_;
  const bool small_;
  Patience& patience_;
};

template <class Codec, int kVectors>
AFD_KERNEL combine_kernel(const __grid_constant__ Endpoint e, const __grid_constant__ CombineArgs args,
                          const __grid_constant__ Tiling tiling) {
  const Span span = Span::of_block(args.tokens, tiling.span_tokens, waves_for(args.tokens, e.shape));
  const Items items(tiling);
  const auto fetch_senders = [&](uint32_t item) {
    const int offset = span.offset_of(items.visit(item));
    return offset < span.count ? bits_as<RankSet>(load8(&args.ticket.destinations(span.first + offset))) : 0;
  };
  const Turn turn(e, e.control->finished);
  RankSet next = span.count ? fetch_senders(warp()) : 0;
  const bool admitted = turn.admits(e, args.ticket.sequence() == turn.cursor.sequence);

  // Headers lead their rows, so waiting for them costs nothing, and it keeps the other warps off the memory system.
  Patience patience;
  Header header;
  if (admitted && threadIdx.x < e.peers) patience.wait_for_header(e, threadIdx.x, turn.cursor, header);
  const bool answered = __syncthreads_and(admitted && !patience.gave_up());

  Combiner<Codec, kVectors> combiner(e, turn.cursor, e.in.is_small(args.tokens), patience);
  for (uint32_t item = warp(); item < span.visits() * items.per_visit; item += warps()) {
    const RankSet senders = next;
    next = fetch_senders(item + warps());
    const int offset = span.offset_of(items.visit(item)), token = span.first + offset, index = items.piece(item);
    if (offset >= span.count) continue;
    const auto part =
        answered && senders != kInvalidRoute ? combiner.sum(token, index, senders) : Piece<kVectors>::filled(kAllOnes);
    part.to_array(e.in, args.y, nullptr, token, index);
  }
  turn.end(e, e.control->finished);
}

auto kernel_for(Dtype dtype, int vectors) {
  return with_codec(
      dtype, [&]<class Codec>(Codec) { return vectors == 1 ? combine_kernel<Codec, 1> : combine_kernel<Codec, 2>; });
}

}  // namespace

void combine(const Endpoint& e, const CombineArgs& args, cudaStream_t stream) {
  const Tiling tiling = Tiling::of(
      {.tokens = args.tokens, .row_bytes = e.in.row_bytes, .blocks = e.blocks, .whole_rows = false, .most_vectors = 2});
  launch(kernel_for(e.shape.dtype, tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps, 0, stream, e, args,
         tiling);
}

void load_combine(const Shape& shape) {
  for (const int vectors : {1, 2}) load(kernel_for(shape.dtype, vectors));
}

}  // namespace afd::gpu
