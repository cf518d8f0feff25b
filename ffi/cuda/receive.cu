// Receive: waits for every sender, sorts the slots by group, and copies rows from the boxes into the batch.
#include "cuda/kernels.h"
#include "cuda/sort.cuh"

namespace afd::gpu {
namespace {

// One thread's slot of a tile.
struct Slot {
  Place place;  // token -1 where the tile has none
  uint32_t word, weight;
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

// `kSmall` says that every sender must be small.
template <int kVectors, bool kFp8, bool kSmall>
class Receiver {
 public:
  using Part = Piece<kVectors, kFp8>;

  AFD_DEVICE Receiver(const Endpoint& e, const ReceiveArgs& args, const Items& items, const Sorting& sorting, Cursor cursor,
                      Shared& shared, int32_t* counters)
      : e_(e), args_(args), items_(items), sorting_(sorting), cursor_(cursor), shared_(shared), line_(shared.line),
        groups_(sorting, counters),
        // The last threads have the slots and the first warps the rows, so in a small exchange they work side by side.
        tile_token_((blockDim.x - 1 - threadIdx.x) / sorting.top_k), tile_slot_((blockDim.x - 1 - threadIdx.x) % sorting.top_k) {}

  // Whether the block did its part. The answer is the same in all its threads.
  AFD_DEVICE bool run(bool admitted) {
    groups_.clear();
    if (admitted && warp() == 0) well_ = shared_.line.wait_for_headers(e_, args_, cursor_);
    if (admitted && warp() != 0) wipe_previous_routes();
    if (!__syncthreads_and(admitted && well_)) return false;

    const int tokens = line_.starts[e_.peers];
    span_ = Span::of_block(tokens, (tokens + gridDim.x - 1) / sorting_.spans, kSmall ? 1 : waves_for(line_.most_tokens, e_.shape));
    if (span_.waves > 1 && span_.count) span_.phase = line_.locate(span_.first).token;
    Slot slot = fetch_slot(0);
    well_ = groups_.count<kSmall ? 1 : 4>(e_, cursor_, line_, span_.first, args_.by_token);
    enter(slot);
    if (!__syncthreads_and(well_)) return false;

    Source source = locate_item(tile_at(0), warp());
    if (all_small() && source.row) source.part.read_box(e_.in, source.row, source.byte);  // a guess that it comes here
    if (warp() == 1) shared_.used_rows = groups_.place();
    Seat seat = take_seat(slot, 0);
    __syncthreads();
    if (shared_.used_rows > args_.rows) {
      fail(e_, FaultKind::kTooManyRows, e_.rank, cursor_.sequence, shared_.used_rows, args_.rows);
      return false;
    }

    if (warp() == warps() / 2) describe_batch();
    if (args_.align > 1) pad_groups();
    AFD_ROLLED for (int offset = 0;;) {
      record(slot, seat, offset);
      copy_tile(tile_at(offset), source);
      offset += sorting_.tile_tokens;
      if (offset >= span_.count) break;
      slot = fetch_slot(offset);
      groups_.close_tile();
      enter(slot);
      if (!__syncthreads_and(well_)) return false;
      source = locate_item(tile_at(offset), warp());
      seat = take_seat(slot, offset);
      __syncthreads();
    }
    if (args_.by_token) blank_routes(shared_.used_rows, block(), blocks());
    return true;
  }

  AFD_DEVICE void leave_empty() const {
    if (block() == 0) {
      AFD_ROLLED for (int g = threadIdx.x; g < args_.groups(e_.local_experts); g += blockDim.x) args_.group_sizes[g] = args_.counts[g] = 0;
      *args_.tag_out = 0;
    }
    // Block 0 may have got through just as this one gave up, and this one cannot tell which rows were its own.
    const bool alone = __syncthreads_or(!well_);
    if (alone) fill_rows(0, args_.rows, kAllOnes);
    if (args_.by_token) blank_routes(0, alone ? 0 : block(), alone ? 1 : blocks());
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

  AFD_DEVICE bool is_small(int sender) const { return kSmall || e_.in.is_small(line_.tokens_of(sender)); }
  AFD_DEVICE bool all_small() const { return kSmall || e_.in.is_small(line_.most_tokens); }
  AFD_DEVICE Span tile_at(int offset) const {
    return Span::of(span_.first + offset, min(sorting_.tile_tokens, span_.count - offset), span_.waves, span_.phase);
  }

  // All blocks read all routes, so they can be wiped only by the next receive, while it waits. The spare slot of
  // their ring keeps the sender away until this exchange has been answered.
  AFD_DEVICE void wipe_previous_routes() const {
    const Cursor previous = cursor_.previous(e_.shape.depth);
    const int crew = blocks() * (warps() - 1), each = max(crew / sorting_.senders, 1);
    AFD_ROLLED for (int job = (warp() - 1) * blocks() + block(); job < each * e_.peers; job += crew) {
      const Box box = e_.inbox(job % sorting_.senders, previous);
      const Header header = read_header(box.header);
      const uint32_t slots = header.belongs_to(previous.sequence) ? header.tokens() * e_.shape.top_k : 0;
      AFD_ROLLED for (uint32_t i = job / sorting_.senders * kWarpSlots + 4 * lane(); i < slots; i += each * kWarpSlots) {
        store_shared_words(box.experts + i, splat(kEmpty));
        store_shared_words(box.weights + i, splat(kEmpty));
      }
    }
  }

  AFD_DEVICE void load_slot(Slot& slot) const {
    const Box box = e_.inbox(slot.place.sender, cursor_);
    const int at = slot.place.token * e_.shape.top_k + tile_slot_;
    slot.word = load_relaxed(box.experts + at);  // relaxed: each word marks its own arrival
    slot.weight = load_relaxed(box.weights + at);
  }

  AFD_DEVICE Slot fetch_slot(int offset) const {
    Slot slot{{0, -1}, route_word(-1, tile_slot_), 0};
    if (tile_token_ < tile_at(offset).count) {
      slot.place = line_.locate(span_.first + offset + tile_token_);
      load_slot(slot);
    }
    return slot;
  }

  AFD_DEVICE void enter(Slot& slot) {
    const auto arrived = [&] { return max(slot.word, slot.weight) != kEmpty; };
    if (!arrived()) well_ = well_ && wait(e_, slot.place.sender, cursor_, [&] { return load_slot(slot), arrived(); });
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

  // Writes a slot into the plan, and into the token layout's routes.
  AFD_DEVICE void record(const Slot& slot, Seat seat, int offset) const {
    if (blockIdx.y != 0 || tile_token_ >= tile_at(offset).visits()) return;
    const int row = row_of(seat), expert = expert_of(slot.word), place = place_of(slot.word);
    const uint32_t visit = blockIdx.x * items_.list_visits() + span_.visit_of(offset + tile_token_);
    const Plan& plan = args_.plan;
    if (place == 0) plan.visits[visit] = {slot.place.token, static_cast<int16_t>(slot.place.sender), is_small(slot.place.sender)};
    if (place < plan.width) plan.terms[visit * plan.width + place] = {row, bits_as<float>(slot.weight)};
    if (expert >= 0) tally(&e_.control->expert_tokens[expert], 1);
    if (args_.by_token && row >= 0) {
      const int64_t at = int64_t{row} * e_.shape.top_k + tile_slot_;
      args_.expert_ids[at] = expert;
      args_.weights[at] = expert < 0 ? 0 : slot.weight;
    }
  }

  // By one warp. The blocks share the work.
  AFD_DEVICE void describe_batch() const {
    if (blockIdx.y == 0)
      args_.plan.lists[blockIdx.x] = {cursor_.sequence, span_.visits_per_wave, static_cast<int16_t>(span_.waves), !all_small()};
    if (block() != 0) return;
    *args_.tag_out = line_.tag;
    AFD_ROLLED for (int g = lane(); g < args_.groups(e_.local_experts); g += kLanes) {
      args_.counts[g] = groups_.size(g);
      args_.group_sizes[g] = groups_.padded(groups_.size(g));
    }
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
      AFD_ROLLED for (int first = 0; first < count; first += 4) {
        int rows[4];
        AFD_UNROLLED for (int r = 0; r < 4; ++r) rows[r] = __shfl_sync(kAllLanes, row, first + r);
        AFD_UNROLLED for (int r = 0; r < 4; ++r) {
          if (rows[r] >= 0) source.part.write_array(e_.in, args_.x, args_.scales, rows[r], source.byte, CachePolicy::of(!source.small));
        }
      }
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

  AFD_DEVICE void fill_rows(int64_t first, int64_t end, uint32_t word) const {
    const int64_t pairs = e_.in.row_bytes / 8, scales = e_.in.scales;
    AFD_ROLLED for (int64_t i = first * pairs + threadIdx.x; i < end * pairs; i += blockDim.x) reinterpret_cast<uint2*>(args_.x)[i] = {word, word};
    AFD_ROLLED for (int64_t i = first * scales + threadIdx.x; i < end * scales; i += blockDim.x) args_.scales[i] = word;
  }

  AFD_DEVICE void pad_groups() const {
    AFD_ROLLED for (int g = block(); g < e_.local_experts; g += blocks()) {
      fill_rows(groups_.begin(g) + groups_.size(g), groups_.begin(g) + groups_.padded(groups_.size(g)), 0);
    }
  }

  // In the token layout, rows past the live ones have no experts.
  AFD_DEVICE void blank_routes(int64_t first_row, int share, int shares) const {
    const int64_t top_k = e_.shape.top_k;
    AFD_ROLLED for (int64_t i = first_row * top_k + share * blockDim.x + threadIdx.x; i < args_.rows * top_k; i += shares * blockDim.x) {
      args_.expert_ids[i] = -1;
      args_.weights[i] = 0;
    }
  }

  const Endpoint& e_;
  const ReceiveArgs& args_;
  const Items& items_;
  const Sorting& sorting_;
  const Cursor cursor_;
  Shared& shared_;
  const Line& line_;
  const Groups groups_;
  const int tile_token_, tile_slot_;
  Span span_;
  bool well_ = true;  // until this thread gives up a wait
};

template <int kVectors, bool kFp8, bool kSmall>
AFD_KERNEL receive_kernel(const __grid_constant__ Items items, const __grid_constant__ Sorting sorting,
                          const __grid_constant__ ReceiveArgs args, const __grid_constant__ Endpoint e) {
  __shared__ Shared shared;
  extern __shared__ int4 counters[];
  const Turn turn(e, e.control->started);
  const bool admitted = turn.admits(e, may_start(turn.cursor.sequence, finished_exchanges(e), e.shape.depth));
  turn.advance(e, e.control->started);
  Receiver<kVectors, kFp8, kSmall> receiver(e, args, items, sorting, turn.cursor, shared, &counters->x);
  if (!receiver.run(admitted)) receiver.leave_empty();
}

template <int kVectors, bool kSmall>
auto kernel_for(bool fp8) {
  return fp8 ? receive_kernel<kVectors, true, kSmall> : receive_kernel<kVectors, false, kSmall>;
}

auto kernel_for(bool fp8, bool small, int vectors) {
  if (!small) return kernel_for<kLargeVectors, false>(fp8);
  return with_vectors(vectors, [&](auto v) { return kernel_for<v, true>(fp8); });
}

}  // namespace

Tiling receive_tiling(const Endpoint& e, int tokens) {
  Tiling tiling = Tiling::of({.tokens = e.peers * tokens, .row_bytes = e.in.row_bytes, .blocks = e.blocks, .small = e.in.is_small(tokens)});
  // If that can be, the warps that have the span's slots are others than those that count routes and move rows.
  const int64_t counting = e.peers * ceil_div<int64_t>(int64_t{tokens} * e.shape.top_k, kWarpSlots);
  const int64_t sorting = ceil_div<int64_t>(int64_t{tiling.items.list_visits()} * e.shape.top_k, kLanes);
  tiling.warps = std::min<int64_t>(std::max<int64_t>(counting, tiling.warps) + sorting, kMostWarps);
  return tiling;
}

void receive(const Endpoint& e, const ReceiveArgs& args, cudaStream_t stream) {
  const Tiling tiling = receive_tiling(e, args.tokens);
  const Sorting sorting = Sorting::of(e, args, tiling);
  launch(kernel_for(e.shape.fp8, e.in.is_small(args.tokens), tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps,
         4 * Sorting::counters(sorting.groups, sorting.bands), stream, tiling.items, sorting, args, e);
}

void load_receive(const Shape& shape) {
  for (const int vectors : {1, 2, 4})
    for (const bool small : {false, true})
      check(cudaFuncSetAttribute(kernel_for(shape.fp8, small, vectors), cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 4 * Sorting::counters(kMaxExperts, 1)),
            "load a kernel on this GPU");
}

}  // namespace afd::gpu
