// Receive: waits for every sender, sorts the slots by group, and copies rows from the boxes into the batch.
//
// All senders' tokens stand in one line, and each block takes a span of it. Every block counts all the routes for
// itself, which tells it where its span's rows go with no word from another block.
#include "cuda/kernels.h"
#include "cuda/piece.cuh"
#include "cuda/turn.cuh"

namespace afd::gpu {
namespace {

// A span is sorted a tile at a time, with a thread for each slot. A tile is a few bands of 32 tokens.
constexpr int kBandTokens = 32;
constexpr int kMostBands = 8;
constexpr int kHeaderWarps = kMaxRanks / kLanes;

struct Tiles {
  int32_t tokens, bands;

  static Tiles of(const Tiling& tiling, int top_k, int groups) {
    const int room = kBandTokens * std::min(kMostBands, kMaxExperts / groups);
    const int tokens = std::min({tiling.list_visits(), tiling.warps * kLanes / top_k, room});
    return {tokens - tokens % Plan::kMaxWaves, ceil_div(tokens, kBandTokens)};
  }
  size_t shared_bytes(int groups) const { return (2 + bands) * groups * sizeof(int32_t); }
};

struct Place {
  int32_t sender, token;
};

// One thread's slot of a tile.
struct Slot {
  Place place;  // token -1 where there is no slot
  uint32_t word, weight;
};

struct Shared {
  Header headers[kMaxRanks];
  int32_t rows[kMostThreads];  // of the tile's slots
  int64_t used_rows;
};

template <int kVectors>
class Receiver {
 public:
  using Part = Piece<kVectors>;

  AFD_DEVICE Receiver(const Endpoint& e, const ReceiveArgs& args, const Tiling& tiling, Tiles tiles, Cursor cursor,
                      Shared& shared, int32_t* counters)
      : e_(e), args_(args), tiling_(tiling), tiles_(tiles), cursor_(cursor), shared_(shared), counters_(counters) {}

  // Whether the block did its part. The answer is the same in all its threads.
  AFD_DEVICE bool run(bool admitted, int32_t tag) {
    for (int i = threadIdx.x; i < (2 + tiles_.bands) * groups(); i += blockDim.x) counters_[i] = 0;
    if (admitted && warp() >= kHeaderWarps) wipe_previous_routes();
    if (admitted && threadIdx.x < e_.peers)
      patience_.wait_for_header(e_, threadIdx.x, cursor_, shared_.headers[threadIdx.x]);
    if (!all_agree(admitted) || !read_headers(tag)) return false;

    // The first tile's slots and rows are fetched while the routes are counted.
    Slot slot = fetch_slot(0);
    Part part = fetch_first_part();
    count_routes();
    mark(slot);
    if (!all_agree(true)) return false;
    if (warp() == 0) place_groups();
    __syncthreads();
    if (shared_.used_rows > args_.rows) {
      fail(e_, {FaultKind::kTooManyRows, e_.rank, shared_.used_rows, args_.rows, cursor_.sequence});
      return false;
    }

    for (int offset = 0; offset < span_.visits();) {
      assign_row(slot, offset);
      __syncthreads();
      copy_tile(offset, part);
      offset += tiles_.tokens;
      if (offset >= span_.visits()) break;
      slot = fetch_slot(offset);
      close_tile();
      mark(slot);
      if (!all_agree(true)) return false;
    }
    if (threadIdx.x == 0 && blockIdx.y == 0)
      args_.plan.lists[blockIdx.x] = {cursor_.sequence, span_.visits_per_wave, static_cast<int16_t>(span_.waves),
                                      !e_.in.is_small(most_tokens_)};
    if (threadIdx.x == 0 && block() == 0) *args_.tag_out = shared_.headers[0].tag();
    if (args_.align > 1) pad_groups();
    if (args_.by_token) blank_routes(shared_.used_rows, block(), blocks());
    return true;
  }

  AFD_DEVICE void leave_empty() {
    if (block() == 0) {
      for (int g = threadIdx.x; g < groups(); g += blockDim.x) args_.group_sizes[g] = args_.counts[g] = 0;
      *args_.tag_out = 0;
    }
    // Block 0 may have got through just as this one gave up, and cannot tell which rows would have been its own.
    const bool alone = __syncthreads_or(patience_.gave_up());
    if (alone) fill_rows(0, args_.rows, kAllOnes);
    if (args_.by_token) blank_routes(0, alone ? 0 : block(), alone ? 1 : blocks());
  }

 private:
  AFD_DEVICE int groups() const { return args_.groups(e_.local_experts); }
  AFD_DEVICE int tokens_of(int sender) const { return shared_.headers[sender].tokens(); }
  // For each group: the count of rows before this span, and then the row for its next token.
  AFD_DEVICE int32_t* next_row() const { return counters_; }
  // For each group: the count of the other rows, and then the end of its live rows.
  AFD_DEVICE int32_t* end_row() const { return counters_ + groups(); }
  // For each group: the set of a band's tokens that have a row in it. The route check allows a token only one.
  AFD_DEVICE int32_t* members(int band) const { return counters_ + (2 + band) * groups(); }

  AFD_DEVICE bool all_agree(bool well) const { return __syncthreads_and(well && !patience_.gave_up()); }

  AFD_DEVICE Place locate(int index) const {
    Place place{0, index};
    while (place.sender + 1 < e_.peers && place.token >= tokens_of(place.sender))
      place.token -= tokens_of(place.sender++);
    return place;
  }

  // All blocks read all routes, so they can be wiped only by the next receive, while it waits. The spare slot of
  // their ring keeps the sender away until this exchange has been answered.
  AFD_DEVICE void wipe_previous_routes() const {
    const Cursor previous = cursor_.previous(e_.shape.depth);
    const uint32_t crew = blocks() * (warps() - kHeaderWarps), each = max(crew / e_.peers, 1);
    for (uint32_t job = (warp() - kHeaderWarps) * blocks() + block(); job < each * e_.peers; job += crew) {
      const Box box = e_.inbox(job % e_.peers, previous);
      const Header header = Patience::read_header(box.header);
      const int slots = header.belongs_to(previous.sequence) ? header.tokens() * e_.shape.top_k : 0;
      for (int64_t i = 4 * (job / e_.peers * kLanes + lane()); i < slots; i += 4 * each * kLanes) {
        store_shared_words(box.experts + i, splat(kEmpty));
        store_shared_words(box.weights + i, splat(kEmpty));
      }
    }
  }

  AFD_DEVICE bool read_headers(int32_t tag) {
    uint32_t tokens = 0;
    for (int s = 0; s < e_.peers; ++s) {
      const Fault fault = check_header(args_, s, shared_.headers[s], shared_.headers[0], tag, cursor_.sequence);
      if (fault.kind != FaultKind::kNone) return fail(e_, fault), false;
      tokens += tokens_of(s);
      most_tokens_ = max(most_tokens_, tokens_of(s));
    }
    span_ = Span::of_block(tokens, ceil_div(tokens, gridDim.x), waves_for(most_tokens_, e_.shape));
    span_.phase = locate(span_.first).token;
    return true;
  }

  AFD_DEVICE void count_routes() {
    constexpr int kWarpSlots = 4 * kLanes;
    const Place first = locate(span_.first);
    const uint32_t jobs = e_.peers * ceil_div(most_tokens_ * e_.shape.top_k, kWarpSlots);
    for (uint32_t job = warp(); job < jobs; job += warps()) {
      const int sender = job % e_.peers, at = job / e_.peers * kWarpSlots + 4 * lane();
      const int live = tokens_of(sender) * e_.shape.top_k - at;
      if (live <= 0) continue;
      const uint32_t* from = e_.inbox(sender, cursor_).experts + at;
      uint4 v;
      const bool arrived = patience_.wait(e_, sender, cursor_.sequence, [&] {
        v = load_shared_words(from);  // relaxed: each word marks its own arrival
        v = {v.x, live > 1 ? v.y : kElsewhere, live > 2 ? v.z : kElsewhere, live > 3 ? v.w : kElsewhere};
        return !has_empty_word(v);
      });
      if (!arrived) return;
      const int earlier = sender == first.sender ? first.token * e_.shape.top_k - at : sender < first.sender ? 4 : 0;
      const uint32_t words[4] = {v.x, v.y, v.z, v.w};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        if (const int group = group_of(words[i], args_.by_token); group >= 0)
          atomicAdd((i < earlier ? next_row() : end_row()) + group, 1);
    }
  }

  // By one warp: a prefix sum over the groups, a run of them in each lane. Odd runs avoid bank conflicts.
  AFD_DEVICE void place_groups() const {
    const int run = ceil_div(groups(), kLanes) | 1, first = lane() * run, end = min(first + run, groups());
    const auto padded = [&](int count) { return args_.align == 1 ? count : round_up(count, args_.align); };
    int own = 0;
    for (int g = first; g < end; ++g) own += padded(next_row()[g] + end_row()[g]);
    int row = own;
    for (int step = 1; step < kLanes; step *= 2)
      if (const int below = __shfl_up_sync(kAllLanes, row, step); lane() >= step) row += below;
    if (lane() == kLanes - 1) shared_.used_rows = row;
    const bool fits = __shfl_sync(kAllLanes, row, kLanes - 1) <= args_.rows;
    row -= own;
    for (int g = first; g < end; ++g) {
      const int count = next_row()[g] + end_row()[g];
      next_row()[g] += row;
      end_row()[g] = row + count;
      row += padded(count);
      if (block() == 0 && fits) args_.counts[g] = count, args_.group_sizes[g] = padded(count);
    }
  }

  AFD_DEVICE int tile_token() const { return threadIdx.x / e_.shape.top_k; }
  AFD_DEVICE int tile_slot() const { return threadIdx.x % e_.shape.top_k; }

  AFD_DEVICE void load_slot(Slot& slot) const {
    const Box box = e_.inbox(slot.place.sender, cursor_);
    const int at = slot.place.token * e_.shape.top_k + tile_slot();
    slot.word = load_relaxed(box.experts + at);  // relaxed: each word marks its own arrival
    slot.weight = load_relaxed(box.weights + at);
  }

  AFD_DEVICE Slot fetch_slot(int tile_offset) const {
    Slot slot{{0, -1}, kElsewhere, 0};
    if (tile_token() < min(tiles_.tokens, span_.count - tile_offset)) {
      slot.place = locate(span_.first + tile_offset + tile_token());
      load_slot(slot);
    }
    return slot;
  }

  AFD_DEVICE void mark(Slot& slot) {
    if (max(slot.word, slot.weight) == kEmpty)
      patience_.wait(e_, slot.place.sender, cursor_.sequence, [&] {
        load_slot(slot);
        return max(slot.word, slot.weight) != kEmpty;
      });
    if (const int group = group_of(slot.word, args_.by_token); group >= 0)
      atomicOr(members(tile_token() / kBandTokens) + group, 1 << tile_token() % kBandTokens);
  }

  // The row of this thread's token in a group, or -1.
  AFD_DEVICE int row_in(int group) const {
    const int band = tile_token() / kBandTokens;
    const uint32_t bit = 1u << tile_token() % kBandTokens, set = members(band)[group];
    int row = next_row()[group] + __popc(set & (bit - 1));
    for (int b = 0; b < band; ++b) row += __popc(members(b)[group]);
    return set & bit ? row : -1;
  }

  AFD_DEVICE void assign_row(const Slot& slot, int tile_offset) const {
    if (tile_token() >= min(tiles_.tokens, span_.visits() - tile_offset)) return;
    const int expert = expert_of(slot.word), group = args_.by_token ? 0 : expert;
    const int row = group < 0 ? -1 : row_in(group);
    shared_.rows[threadIdx.x] = row;
    if (blockIdx.y != 0) return;

    const int64_t visit = int64_t{blockIdx.x} * tiling_.list_visits() + span_.visit_of(tile_offset + tile_token());
    if (tile_slot() == 0)
      args_.plan.visits[visit] = {slot.place.token, static_cast<int16_t>(slot.place.sender),
                                  e_.in.is_small(tokens_of(slot.place.sender))};
    if (tile_slot() < args_.plan.width)
      args_.plan.terms[visit * args_.plan.width + tile_slot()] = {row,
                                                                  args_.by_token ? 1 : bits_as<float>(slot.weight)};
    if (args_.by_token && row >= 0) {
      const int64_t at = int64_t{row} * e_.shape.top_k + tile_slot();
      args_.expert_ids[at] = expert;
      args_.weights[at] = expert < 0 ? 0 : slot.weight;
    }
    if (expert >= 0) tally(&e_.control->expert_tokens[expert], 1);
  }

  AFD_DEVICE void close_tile() const {
    for (int g = threadIdx.x; g < groups(); g += blockDim.x)
      for (int band = 0; band < tiles_.bands; ++band) {
        next_row()[g] += __popc(members(band)[g]);
        members(band)[g] = 0;
      }
    __syncthreads();
  }

  AFD_DEVICE char* box_row(Place place, bool small) const {
    return e_.in.row(e_.inbox(place.sender, cursor_), place.token, small);
  }

  // A guess that the token comes here and has arrived. It is empty, or never used, if not.
  AFD_DEVICE Part fetch_first_part() const {
    const Items items(tiling_);
    const int offset = items.visit(warp());
    if (!e_.in.is_small(most_tokens_) || offset >= min(span_.count, tiles_.tokens)) return Part::filled(kEmpty);
    return Part::from_box(e_.in, box_row(locate(span_.first + offset), true), items.piece(warp()));
  }

  AFD_DEVICE void copy_tile(int tile_offset, Part& part) {
    const Span tile =
        Span::of(span_.first + tile_offset, min(tiles_.tokens, span_.count - tile_offset), span_.waves, span_.phase);
    const Items items(tiling_);
    for (uint32_t item = warp(); item < tile.visits() * items.per_visit; item += warps()) {
      const int offset = tile.offset_of(items.visit(item));
      const int row =
          offset < tile.count && lane() < args_.plan.width ? shared_.rows[offset * e_.shape.top_k + lane()] : -1;
      if (const uint32_t slots = __ballot_sync(kAllLanes, row >= 0))
        copy_part(locate(tile.first + offset), items.piece(item), slots, row, part);
      part = Part::filled(kEmpty);
    }
  }

  // A part that never comes stays all ones, which is NaN.
  AFD_DEVICE void copy_part(Place place, int index, uint32_t slots, int row, Part& part) {
    const bool small = e_.in.is_small(tokens_of(place.sender));
    char* from = box_row(place, small);
    if (!small) {
      if (patience_.wait_for_flag(e_, place.sender, cursor_, place.token)) part = Part::from_box(e_.in, from, index);
    } else if (!part.arrived()) {
      patience_.wait(e_, place.sender, cursor_.sequence, [&] {
        part = Part::from_box(e_.in, from, index);
        return part.arrived();
      });
    }
    while (slots) part.to_array(e_.in, args_.x, args_.scales, __shfl_sync(kAllLanes, row, pop(slots)), index);
    if (small) Part::rearm(e_.in, from, index);
  }

  AFD_DEVICE void fill_rows(int64_t first, int64_t end, uint32_t word) const {
    const int64_t doubles = e_.in.row_bytes / 8, scales = e_.in.scales;
    for (int64_t i = first * doubles + threadIdx.x; i < end * doubles; i += blockDim.x)
      reinterpret_cast<uint2*>(args_.x)[i] = {word, word};
    for (int64_t i = first * scales + threadIdx.x; i < end * scales; i += blockDim.x) args_.scales[i] = word;
  }

  AFD_DEVICE void pad_groups() const {
    for (int g = block(); g < groups(); g += blocks()) fill_rows(end_row()[g], round_up(end_row()[g], args_.align), 0);
  }

  // In the token layout, rows past the live ones have no experts.
  AFD_DEVICE void blank_routes(int64_t first_row, int share, int shares) const {
    const int64_t top_k = e_.shape.top_k;
    for (int64_t i = first_row * top_k + share * blockDim.x + threadIdx.x; i < args_.rows * top_k;
         i += shares * blockDim.x) {
      args_.expert_ids[i] = -1;
      args_.weights[i] = 0;
    }
  }

  const Endpoint& e_;
  const ReceiveArgs& args_;
  const Tiling& tiling_;
  const Tiles tiles_;
  const Cursor cursor_;
  Shared& shared_;
  int32_t* const counters_;
  Patience patience_;
  Span span_;
  int32_t most_tokens_ = 0;
};

template <int kVectors>
AFD_KERNEL receive_kernel(const __grid_constant__ Endpoint e, const __grid_constant__ ReceiveArgs args,
                          const __grid_constant__ Tiling tiling, const Tiles tiles) {
  __shared__ Shared shared;
  extern __shared__ int32_t counters[];
  const Turn turn(e, e.control->started);
  const uint64_t finished = finished_exchanges(e);
  const int32_t tag = args.tag.value();
  Receiver<kVectors> receiver(e, args, tiling, tiles, turn.cursor, shared, counters);
  if (!receiver.run(turn.admits(e, may_start(turn.cursor.sequence, finished, e.shape.depth)), tag))
    receiver.leave_empty();
  turn.end(e, e.control->started);
}

auto kernel_for(int vectors) {
  return vectors == 1 ? receive_kernel<1> : vectors == 2 ? receive_kernel<2> : receive_kernel<4>;
}

}  // namespace

Tiling receive_tiling(const Endpoint& e, int tokens) {
  Tiling tiling = Tiling::of({.tokens = e.peers * tokens,
                              .row_bytes = e.in.row_bytes,
                              .blocks = e.blocks,
                              .whole_rows = !e.in.is_small(tokens)});
  // Enough warps to count the routes in one step, and to give a span's slots a thread each, if that can be.
  const int64_t counting = e.peers * ceil_div<int64_t>(int64_t{tokens} * e.shape.top_k, 4 * kLanes);
  const int64_t sorting = ceil_div<int64_t>(int64_t{tiling.list_visits()} * e.shape.top_k, kLanes);
  tiling.warps = std::clamp<int64_t>(std::max(counting, sorting), tiling.warps, kMostWarps);
  return tiling;
}

void receive(const Endpoint& e, const ReceiveArgs& args, cudaStream_t stream) {
  const Tiling tiling = receive_tiling(e, args.tokens);
  const int groups = args.groups(e.local_experts);
  const Tiles tiles = Tiles::of(tiling, e.shape.top_k, groups);
  launch(kernel_for(tiling.vectors), dim3(tiling.spans, tiling.shares), tiling.warps, tiles.shared_bytes(groups),
         stream, e, args, tiling, tiles);
}

void load_receive() {
  for (const int vectors : {1, 2, 4})
    check(cudaFuncSetAttribute(kernel_for(vectors), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               Tiles{kBandTokens, 1}.shared_bytes(kMaxExperts)),
          "load a kernel on this GPU");
}

}  // namespace afd::gpu
