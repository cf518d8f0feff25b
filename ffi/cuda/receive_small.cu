// Receive, where the bound on tokens is small. The line has a place for every token that could come, so each thread
// knows its addresses before it waits, and few instructions stand between a route's arrival and the batch.
#include "cuda/batch.cuh"
#include "cuda/inbox.cuh"
#include "cuda/kernels.h"

namespace afd::gpu {
namespace {

// The most route words and rows that threads poll with no header to say that they are on their way.
constexpr int kUngatedSlots = 256;

struct Geometry {
  Groups::Size groups;
  Divisor senders, top_k, tokens;
  int32_t stride;  // between the slots that one thread counts
  bool gated;
};

struct Shared {
  int32_t used_rows, tag;
  uint32_t words[kBandTokens * kMaxTopK];  // of the span's slots
};

// A few of one sender's slots, which one thread counts.
template <int kSlots>
struct Slots {
  int sender, first;
  const Header* header;
  const uint32_t* words;
  int in_span;  // the first slot's index among the span's, which may be out of range

  AFD_DEVICE Slots(const Endpoint& e, const Geometry& g, Cursor cursor, const Span& span) {
    // The last warps count and the first move rows, so in a small exchange they work side by side.
    const int from_last = warps() - 1 - warp();
    sender = from_last % g.senders;
    first = from_last / g.senders * kLanes + lane();
    if (first >= g.stride) first = g.tokens.value * g.top_k.value;
    const Box box = e.inbox(sender, cursor);
    header = pinned(box.header);
    words = pinned(box.experts + first);
    in_span = pinned((sender * g.tokens.value - span.first) * g.top_k.value + first);
  }

  // Whether they all came.
  AFD_DEVICE bool count(const Endpoint& e, const Geometry& g, Cursor cursor, const Span& span, bool by_token,
                        const Groups& groups, Shared& shared) {
    const int most = g.tokens.value * g.top_k.value;
    AFD_ROLLED for (; first < most;
                    first += kSlots * g.stride, words += kSlots * g.stride, in_span += kSlots * g.stride) {
      uint32_t seen[kSlots];
      const bool came = wait(e, sender, cursor, [&] {
        const Header latest = read_header(header);
        // Relaxed: each word marks its own arrival.
        AFD_UNROLLED for (int i = 0; i < kSlots; ++i) seen[i] =
            i == 0 || first + i * g.stride < most ? load_relaxed(words + i * g.stride) : kEmpty;
        const int live = min(latest.tokens() * g.top_k.value, most) - first;
        bool arrived = latest.belongs_to(cursor.sequence);
        AFD_UNROLLED for (int i = 0; i < kSlots; ++i) arrived &= i * g.stride >= live || seen[i] != kEmpty;
        return arrived;
      });
      if (!came) return false;
      // Words past the last slot are empty, and an empty word is in no group.
      AFD_UNROLLED for (int i = 0; i < kSlots; ++i) {
        const int group = group_of(seen[i], by_token), at = in_span + i * g.stride;
        groups.count(group, at < 0);
        if (static_cast<uint32_t>(at) >= span.count * g.top_k.value || seen[i] == kEmpty) continue;
        shared.words[at] = seen[i];
        if (group >= 0) groups.enter(group, at / g.top_k);
      }
    }
    return true;
  }
};

// One item, with a slot of its token in each lane.
template <int kVectors, bool kFp8, bool kAligned>
class Mover {
 public:
  using Part = Piece<kVectors, kFp8>;

  AFD_DEVICE Mover(const Endpoint& e, const ReceiveArgs& args, const Items& items, const Geometry& g, Cursor cursor,
                   const Span& span, int item)
      : offset_(pinned(item / items.per_visit)),
        byte_(pinned(byte_of<kVectors>(items, item))),
        live_(offset_ < span.count),
        place_{pinned((span.first + offset_) / g.tokens), pinned((span.first + offset_) % g.tokens)},
        row_(pinned(e.mailbox_of(place_.sender) + e.in.row_at(cursor, place_.token, true))),
        column_(Part::column_of(e.in, args.x, args.scales, byte_)),
        scale_at_(kFp8 ? pinned(Part::scale_in(e.in, row_, byte_)) : nullptr),
        weight_at_(pinned(e.inbox(place_.sender, cursor).weights + place_.token * e.shape.top_k + lane())) {}

  AFD_DEVICE bool live() const { return live_; }
  // The warp that has a token's first piece writes its entry in the plan.
  AFD_DEVICE bool records() const { return live_ && byte_ < kWarpBytes; }

  // Once the slots have been counted. Its loads are in flight while the groups are placed.
  AFD_DEVICE void start(const Endpoint& e, const ReceiveArgs& args, const Groups& groups, const Shared& shared) {
    word_ = lane() < e.shape.top_k ? shared.words[offset_ * e.shape.top_k + lane()] : kEmpty;
    routed_ = __any_sync(kAllLanes, expert_of(word_) >= 0);
    if (routed_) read(e);
    group_ = args.by_token ? 0 : expert_of(word_);
    rank_ = group_ < 0 ? -1 : groups.rank_of(group_, offset_ & (kBandTokens - 1));
  }

  // Once they have been placed. A part that never comes is NaN.
  AFD_DEVICE bool finish(const Endpoint& e, const ReceiveArgs& args, const Items& items, Cursor cursor,
                         const Groups& groups, bool well) {
    const int row = rank_ < 0 ? -1 : groups.begin(group_) + rank_;
    if (routed_) {
      if (!arrived()) well = well && wait(e, place_.sender, cursor, [&] { return read(e), arrived(); });
      scatter<8, kAligned>(e.in, part_, column_, byte_, args.by_token && lane() ? -1 : row, args.plan.width,
                           Cache::kKeep);
      Piece<kVectors>::leave_box(e.in, row_, byte_, true);
      if (has_scale()) store_relaxed(scale_at_, kEmpty);
    }
    if (records() && lane() < e.shape.top_k) {
      Batch(e, args).record(blockIdx.x * items.list_visits() + offset_, lane(), word_, weight_, row);
    }
    return well;
  }

 private:
  // Relaxed: each word marks its own arrival.
  AFD_DEVICE void read(const Endpoint& e) {
    part_.read_vectors(e.in, row_, byte_);
    if (has_scale()) part_.scale = load_relaxed(scale_at_);
    if (records() && expert_of(word_) >= 0) weight_ = load_relaxed(weight_at_);
  }
  AFD_DEVICE bool has_scale() const { return kFp8 && column_.scale_stride; }
  AFD_DEVICE bool arrived() const { return part_.arrived() && weight_ != kEmpty; }

  int offset_, byte_;
  bool live_, routed_;
  Place place_;
  char* row_;
  typename Part::Column column_;
  uint32_t* scale_at_;
  const uint32_t* weight_at_;
  uint32_t word_, weight_ = 0;
  int group_, rank_;
  Part part_{};
};

template <int kVectors, bool kFp8, bool kAligned>
AFD_KERNEL receive_small_kernel(const __grid_constant__ Items items, const __grid_constant__ Geometry g,
                                const __grid_constant__ ReceiveArgs args, const __grid_constant__ Endpoint e) {
  __shared__ Shared shared;
  extern __shared__ int4 counters[];
  const EndsInOrder after_spread;
  const Turn turn(e, e.control->started);
  const Cursor cursor = turn.cursor;
  const uint64_t finished = finished_exchanges(e);
  int32_t tag = args.tag.value();
  const Span span = Span::of_block(e.peers * args.tokens, items.span_tokens, 1);
  const Groups groups(g.groups, counters);
  const Batch batch(e, args);
  groups.clear();
  AFD_ROLLED for (int i = threadIdx.x; i < span.count * e.shape.top_k; i += blockDim.x) shared.words[i] =
      route_word(-1, i % g.top_k);
  if (!turn.advance(e, e.control->started, turn.admits(e, may_start(cursor.sequence, finished, e.shape.depth))))
    return batch.leave_empty(false);

  if (threadIdx.x == 0 && blockIdx.y == 0) args.plan.lists[blockIdx.x] = {cursor.sequence, span.count, 1, false};
  if (threadIdx.x < span.count && blockIdx.y == 0) {
    const int index = span.first + threadIdx.x;
    args.plan.visits[blockIdx.x * items.list_visits() + threadIdx.x] = {index % g.tokens,
                                                                        static_cast<int16_t>(index / g.tokens), true};
  }
  if (warp() != 0) wipe_previous_routes(e, cursor, g.senders);
  Slots<kVectors> slots(e, g, cursor, span);
  Mover<kVectors, kFp8, kAligned> mover(e, args, items, g, cursor, span, warp());

  // Rule 2. Many threads that polled for long would take the memory system from whatever else runs, so they are
  // held at a gate until the headers are in.
  Header header{};
  bool well = threadIdx.x >= e.peers || wait_for_header(e, threadIdx.x, cursor, header);
  if (g.gated) __syncthreads();
  if (warp() == 0) {
    well = check_headers(e, args, cursor, lane(), well, header, tag);
    shared.tag = tag;
  }
  well = well && slots.count(e, g, cursor, span, args.by_token, groups, shared);
  if (!__syncthreads_and(well)) return batch.leave_empty(!well);

  if (mover.live()) mover.start(e, args, groups, shared);
  if (warp() == warps() - 1) shared.used_rows = groups.place();
  __syncthreads();
  if (!batch.holds(shared.used_rows, cursor)) return batch.leave_empty(false);

  AFD_ROLLED for (int item = warp(); mover.live();) {
    well = mover.finish(e, args, items, cursor, groups, well);
    item += warps();
    if (item >= span.count * items.per_visit.value) break;
    mover = {e, args, items, g, cursor, span, item};
    mover.start(e, args, groups, shared);
  }
  if (block() == blocks() - 1 && warp() == warps() - 1) batch.describe(groups, shared.tag);
  batch.pad(groups, shared.used_rows);
}

// FP8 rows that are not whole vectors have kernels of their own, as their code slows others down even if it is skipped.
auto kernel_for(const Shape& shape, int vectors) {
  return with_vectors(vectors, [&](auto v) {
    if (!shape.fp8) return receive_small_kernel<v, false, true>;
    return shape.hidden % 16 == 0 ? receive_small_kernel<v, true, true> : receive_small_kernel<v, true, false>;
  });
}

}  // namespace

bool receive_small(const Endpoint& e, const ReceiveArgs& args, Queue queue) {
  const Tiling tiling = receive_tiling(e, args.tokens);
  if (!args.tokens || !e.in.is_small(args.tokens) || tiling.items.span_tokens > kBandTokens || e.peers > kMostWarps)
    return false;
  const int slots = args.tokens * e.shape.top_k;
  const int warps = std::min(tiling.warps + e.peers * ceil_div(slots, kLanes), kMostWarps);
  const Geometry g{Groups::Size::of(e, args, 1), Divisor::of(e.peers),     Divisor::of(e.shape.top_k),
                   Divisor::of(args.tokens),     warps / e.peers * kLanes, e.peers * slots > kUngatedSlots};
  // Padding can be far more than the rows, so it gets every block. Shares past the row's end move nothing.
  const int shares = args.align > 1 ? e.blocks / tiling.spans : tiling.shares;
  launch(kernel_for(e.shape, tiling.vectors), dim3(tiling.spans, shares), warps, 4 * g.groups.counters(), queue,
         tiling.items, g, args, e);
  return true;
}

void load_receive_small(const Shape& shape) {
  for (const int vectors : {1, 2, 4}) load(kernel_for(shape, vectors), Groups::kMostBytes);
}

}  // namespace afd::gpu
