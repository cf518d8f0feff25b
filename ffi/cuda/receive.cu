// Receive: waits for every sender, sorts the slots by group, and copies rows from the boxes into the batch. The line
// holds just the tokens that came, so time follows them and not the bound.
#include "cuda/batch.cuh"
#include "cuda/inbox.cuh"
#include "cuda/kernels.h"

namespace afd::gpu {
namespace {

constexpr int kMostBands = 8;

// A tile has a thread for each slot.
struct Geometry {
  Groups::Size groups;
  int32_t tile_tokens;
  Divisor senders, top_k, spans;
};

// What the headers say.
struct Line {
  int32_t starts[kMaxRanks + 1];  // of each sender's tokens
  int32_t most_tokens, tag;

  AFD_DEVICE int tokens_of(int sender) const { return starts[sender + 1] - starts[sender]; }
  // `index` must be in the line.
  AFD_DEVICE Place locate(int index) const {
    int sender = 0;
    AFD_ROLLED while (index >= starts[sender + 1])++ sender;
    return {sender, index - starts[sender]};
  }

  // Rule 2, by one warp. Whether this lane's senders came, and suit the call.
  AFD_DEVICE bool wait_for_headers(const Endpoint& e, const ReceiveArgs& args, Cursor cursor) {
    int32_t expected = args.tag.value(), total = 0, most = 0;
    bool well = true;
    AFD_ROLLED for (int sender = lane(); sender - lane() < e.peers; sender += kLanes) {
      Header header{};
      if (sender < e.peers) well = well && wait_for_header(e, sender, cursor, header);
      well = check_headers(e, args, cursor, sender, well, header, expected);
      int end = header.tokens();
      most = max(most, __reduce_max_sync(kAllLanes, end));
      AFD_ROLLED for (int step = 1; step < min(e.peers, kLanes); step *= 2) {
        if (const int below = __shfl_up_sync(kAllLanes, end, step); lane() >= step) end += below;
      }
      starts[sender + 1] = total + end;
      if (e.peers > kLanes) total += __shfl_sync(kAllLanes, end, kLanes - 1);
    }
    if (lane() == 0) starts[0] = 0, most_tokens = most, tag = expected;
    return well;
  }
};

// One thread's slot of a tile.
struct Slot {
  Place place;  // token -1 where the tile has none
  uint32_t word, weight;

  AFD_DEVICE bool arrived() const { return word != kEmpty && (expert_of(word) < 0 || weight != kEmpty); }
};

// A slot's row, as a group and a rank in it.
struct alignas(8) Seat {
  int32_t group, rank;  // rank -1 for none
};

struct Shared {
  Line line;
  int32_t used_rows;
  Seat seats[kMostThreads];  // of the tile: for each token, those with a row first
};

template <int kVectors, bool kFp8>
class Receiver {
 public:
  using Part = Piece<kVectors, kFp8>;

  AFD_DEVICE Receiver(const Endpoint& e, const ReceiveArgs& args, const Items& items, const Geometry& g, Cursor cursor,
                      Shared& shared, int4* counters)
      : e_(e),
        args_(args),
        items_(items),
        g_(g),
        cursor_(cursor),
        shared_(shared),
        line_(shared.line),
        groups_(g.groups, counters),
        batch_(e, args),
        // The last threads have the slots and the first warps the rows, so with few tokens they work side by side.
        tile_token_((blockDim.x - 1 - threadIdx.x) / g.top_k),
        tile_slot_((blockDim.x - 1 - threadIdx.x) % g.top_k) {}

  AFD_DEVICE void run() {
    if (!fill()) batch_.leave_empty(!well_);
  }

 private:
  // An item, and its part of a row once that has been read.
  struct Source {
    int offset, byte;  // in the tile; in the row
    Place place;
    bool small;
    char* row;  // null past the tile's end
    Part part;
  };

  // Whether the block did its part. The answer is the same in all its threads.
  AFD_DEVICE bool fill() {
    groups_.clear();
    if (warp() == 0) well_ = shared_.line.wait_for_headers(e_, args_, cursor_);
    if (warp() != 0) wipe_previous_routes(e_, cursor_, g_.senders);
    if (!__syncthreads_and(well_)) return false;

    const int tokens = line_.starts[e_.peers];
    span_ = Span::of_block(tokens, (tokens + gridDim.x - 1) / g_.spans, waves_for(line_.most_tokens, e_.shape));
    if (span_.waves > 1 && span_.count) span_.phase = line_.locate(span_.first).token;
    Slot slot = find_slot(0);
    well_ = count_slots(slot);
    enter(slot);
    if (!__syncthreads_and(well_)) return false;

    Source source = locate_item(tile_at(0), warp());
    if (all_small() && source.row) source.part.read_box(e_.in, source.row, source.byte);  // a guess that it comes here
    if (warp() == warps() / 2) shared_.used_rows = groups_.place();
    Seat seat = take_seat(slot, 0);
    __syncthreads();
    if (!batch_.holds(shared_.used_rows, cursor_)) return false;

    if (warp() == warps() / 2 && block() == blocks() - 1) batch_.describe(groups_, line_.tag);
    if (threadIdx.x == blockDim.x / 4 && blockIdx.y == 0)
      args_.plan.lists[blockIdx.x] = {cursor_.sequence, span_.visits_per_wave, static_cast<int16_t>(span_.waves),
                                      !all_small()};
    batch_.pad(groups_, shared_.used_rows);
    AFD_ROLLED for (int offset = 0;;) {
      record(slot, seat, offset);
      copy_tile(tile_at(offset), source);
      offset += g_.tile_tokens;
      if (offset >= span_.count) return true;
      slot = find_slot(offset);
      groups_.close_tile();
      enter(slot);
      if (!__syncthreads_and(well_)) return false;
      source = locate_item(tile_at(offset), warp());
      seat = take_seat(slot, offset);
      __syncthreads();
    }
  }

  AFD_DEVICE bool is_small(int sender) const { return e_.in.is_small(line_.tokens_of(sender)); }
  AFD_DEVICE bool all_small() const { return e_.in.is_small(line_.most_tokens); }
  AFD_DEVICE Span tile_at(int offset) const {
    return Span::of(span_.first + offset, min(g_.tile_tokens, span_.count - offset), span_.waves, span_.phase);
  }

  // Whether they all came. With many, a warp has several loads in flight. The thread's own slot comes with them.
  AFD_DEVICE bool count_slots(Slot& own) const {
    const int jobs = e_.peers * ceil_div<uint32_t>(line_.most_tokens * e_.shape.top_k, kWarpSlots);
    return jobs <= warps() ? count_slots<1>(jobs, own) : count_slots<4>(jobs, own);
  }

  template <int kLoads>
  AFD_DEVICE bool count_slots(int jobs, Slot& own) const {
    AFD_ROLLED for (int job = warp(); job < jobs; job += kLoads * warps()) {
      const uint32_t* from[kLoads];
      int live[kLoads], earlier[kLoads], senders[kLoads], late;
      AFD_UNROLLED for (int l = 0; l < kLoads; ++l) {
        const int sender = senders[l] = (job + l * warps()) % g_.senders;
        const int at = (job + l * warps()) / g_.senders * kWarpSlots + 4 * lane();
        from[l] = e_.inbox(sender, cursor_).experts + at;
        live[l] = line_.tokens_of(sender) * e_.shape.top_k - at;
        earlier[l] = (span_.first - line_.starts[sender]) * e_.shape.top_k - at;
      }
      // All are asked for again together, so the last to come costs one trip. Relaxed: each marks its own arrival.
      uint4 words[kLoads];
      const bool came = wait(e_, late, cursor_, [&] {
        AFD_UNROLLED for (int l = 0; l < kLoads; ++l) words[l] =
            live[l] > 0 ? load_shared_words(from[l]) : splat(kEmpty);
        if (!own.arrived()) load_slot(own);
        late = -1;
        AFD_UNROLLED for (int l = 0; l < kLoads; ++l) {
          const uint4 v = words[l];
          if (live[l] > 0 && has_empty_word({v.x, live[l] > 1 ? v.y : 0, live[l] > 2 ? v.z : 0, live[l] > 3 ? v.w : 0}))
            late = senders[l];
        }
        return late < 0;
      });
      if (!came) return false;
      // Words past the last slot are empty, and an empty word is in no group.
      AFD_UNROLLED for (int l = 0; l < kLoads; ++l) {
        const uint32_t four[4] = {words[l].x, words[l].y, words[l].z, words[l].w};
        AFD_UNROLLED for (int i = 0; i < 4; ++i) groups_.count(group_of(four[i], args_.by_token), i < earlier[l]);
      }
    }
    return true;
  }

  AFD_DEVICE void load_slot(Slot& slot) const {
    const Box box = e_.inbox(slot.place.sender, cursor_);
    const int at = slot.place.token * e_.shape.top_k + tile_slot_;
    slot.word = load_relaxed(box.experts + at);  // relaxed: each word marks its own arrival
    slot.weight = load_relaxed(box.weights + at);
  }

  // It has yet to be loaded.
  AFD_DEVICE Slot find_slot(int offset) const {
    if (tile_token_ >= tile_at(offset).count) return {{0, -1}, route_word(-1, tile_slot_), 0};
    return {line_.locate(span_.first + offset + tile_token_), kEmpty, kEmpty};
  }

  AFD_DEVICE void enter(Slot& slot) {
    if (well_ && !slot.arrived())
      well_ = wait(e_, slot.place.sender, cursor_, [&] { return load_slot(slot), slot.arrived(); });
    if (const int group = group_of(slot.word, args_.by_token); group >= 0) groups_.enter(group, tile_token_);
  }

  // In the token layout all of a token's slots share its seat.
  AFD_DEVICE Seat take_seat(const Slot& slot, int offset) const {
    if (tile_token_ >= tile_at(offset).visits()) return {};
    const int group = args_.by_token ? 0 : expert_of(slot.word);
    const Seat seat = group < 0 ? Seat{0, -1} : Seat{group, groups_.rank_of(group, tile_token_)};
    return shared_.seats[tile_token_ * e_.shape.top_k + place_of(slot.word)] = seat;
  }

  AFD_DEVICE int row_of(Seat seat) const { return seat.rank < 0 ? -1 : groups_.begin(seat.group) + seat.rank; }

  AFD_DEVICE void record(const Slot& slot, Seat seat, int offset) const {
    if (blockIdx.y != 0 || tile_token_ >= tile_at(offset).visits()) return;
    const uint32_t visit = blockIdx.x * items_.list_visits() + span_.visit_of(offset + tile_token_);
    batch_.record(visit, tile_slot_, slot.word, slot.weight, row_of(seat));
    if (tile_slot_ == 0)
      args_.plan.visits[visit] = {slot.place.token, static_cast<int16_t>(slot.place.sender),
                                  is_small(slot.place.sender)};
  }

  AFD_DEVICE Source locate_item(const Span& tile, int item) const {
    Source source{tile.offset_of(item / items_.per_visit), byte_of<kVectors>(items_, item)};
    if (source.offset < tile.count) {
      source.place = line_.locate(tile.first + source.offset);
      source.small = is_small(source.place.sender);
      source.row = e_.mailbox_of(source.place.sender) + e_.in.row_at(cursor_, source.place.token, source.small);
    }
    return source;
  }

  // `source` is this warp's first item.
  AFD_DEVICE void copy_tile(const Span& tile, Source& source) {
    bool read = all_small() && tile.first == span_.first;
    AFD_ROLLED for (int item = warp(); item < tile.visits() * items_.per_visit.value; item += warps(), read = false) {
      if (item != warp()) source = locate_item(tile, item);
      if (!source.row) continue;
      const int row = lane() < args_.plan.width ? row_of(shared_.seats[source.offset * e_.shape.top_k + lane()]) : -1;
      const int count = __popc(__ballot_sync(kAllLanes, row >= 0));
      if (!count) continue;
      if (!read || !source.part.arrived()) read_part(source);
      scatter<4>(e_.in, source.part, Part::column_of(e_.in, args_.x, args_.scales, source.byte), source.byte, row,
                 count, Cache::kPassThrough);
      Part::leave_box(e_.in, source.row, source.byte, source.small);
    }
  }

  // A part that never comes is NaN.
  AFD_DEVICE void read_part(Source& source) {
    const auto look = [&] {
      source.part.read_box(e_.in, source.row, source.byte);
      return !source.small || source.part.arrived();
    };
    if (well_ && !source.small) well_ = wait_for_flag(e_, source.place.sender, cursor_, source.place.token);
    if (well_) well_ = wait(e_, source.place.sender, cursor_, look);
    if (!well_) source.part = Part::filled(kAllOnes);
  }

  const Endpoint& e_;
  const ReceiveArgs& args_;
  const Items& items_;
  const Geometry& g_;
  const Cursor cursor_;
  Shared& shared_;
  const Line& line_;
  const Groups groups_;
  const Batch batch_;
  const int tile_token_, tile_slot_;
  Span span_;
  bool well_ = true;  // until this thread gives up a wait
};

template <int kVectors, bool kFp8>
AFD_KERNEL receive_kernel(const __grid_constant__ Items items, const __grid_constant__ Geometry g,
                          const __grid_constant__ ReceiveArgs args, const __grid_constant__ Endpoint e) {
  __shared__ Shared shared;
  extern __shared__ int4 counters[];
  const EndsInOrder after_spread;
  const Turn turn(e, e.control->started);
  const bool in_order = may_start(turn.cursor.sequence, finished_exchanges(e), e.shape.depth);
  if (!turn.advance(e, e.control->started, turn.admits(e, in_order))) return Batch(e, args).leave_empty(false);
  Receiver<kVectors, kFp8>(e, args, items, g, turn.cursor, shared, counters).run();
}

auto kernel_for(bool fp8, bool by_token) {
  if (by_token) return fp8 ? receive_kernel<kTokenVectors, true> : receive_kernel<kTokenVectors, false>;
  return fp8 ? receive_kernel<kLargeVectors, true> : receive_kernel<kLargeVectors, false>;
}

}  // namespace

Tiling receive_tiling(const Endpoint& e, int tokens) {
  // Half the usual share, since a row may be written several times.
  const int blocks = blocks_for(e.peers * tokens, e.in.row_bytes, e.blocks, kBlockBytes / 2);
  return Tiling::of(
      {.tokens = e.peers * tokens, .row_bytes = e.in.row_bytes, .blocks = blocks, .small = e.in.is_small(tokens)});
}

void receive(const Endpoint& e, const ReceiveArgs& args, Queue queue) {
  if (receive_small(e, args, queue)) return;
  const int spans = receive_tiling(e, args.tokens).spans;
  const Tiling tiling = Tiling::of({.tokens = e.peers * args.tokens,
                                    .row_bytes = e.in.row_bytes,
                                    .blocks = e.blocks,
                                    .small = e.in.is_small(args.tokens),
                                    .spans = spans,
                                    .fewest_vectors = args.by_token ? kTokenVectors : kLargeVectors});
  const int room = kBandTokens * std::min(kMostBands, kMaxExperts / Groups::Size::of(e, args, 1).groups);
  const int tile = std::min({tiling.items.list_visits(), kMostThreads / e.shape.top_k, room});
  const Geometry g{Groups::Size::of(e, args, ceil_div(tile, kBandTokens)), tile - tile % Plan::kMaxWaves,
                   Divisor::of(e.peers), Divisor::of(e.shape.top_k), Divisor::of(spans)};
  launch(kernel_for(e.shape.fp8, args.by_token), dim3(spans, tiling.shares), kMostWarps, 4 * g.groups.counters(), queue,
         tiling.items, g, args, e);
}

void load_receive(const Shape& shape) {
  for (const bool by_token : {false, true}) load(kernel_for(shape.fp8, by_token), Groups::kMostBytes);
  load_receive_small(shape);
}

}  // namespace afd::gpu
