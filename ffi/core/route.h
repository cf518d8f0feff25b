// Reading and checking a token's expert ids, and their form on the wire.
#pragma once

#include "core/shape.h"

namespace afd {

// Expert ids of any integer type.
struct Ids {
  const void* data;
  int32_t bytes;
  bool is_signed;

  AFD_INLINE int64_t operator[](int64_t i) const {
    if (bytes == 4) return read<int32_t, uint32_t>(i);
    if (bytes == 8) return read<int64_t, uint64_t>(i);
    return bytes == 2 ? read<int16_t, uint16_t>(i) : read<int8_t, uint8_t>(i);
  }

  // Whether an id names an expert or is the -1 of an unused slot, which an unsigned type cannot hold.
  AFD_INLINE bool in_range(int64_t id, int num_experts) const { return id < num_experts && id >= (is_signed ? -1 : 0); }

  template <class Signed, class Unsigned>
  AFD_INLINE int64_t read(int64_t i) const {
    const Unsigned bits = static_cast<const Unsigned*>(data)[i];
    return is_signed ? static_cast<int64_t>(static_cast<Signed>(bits)) : static_cast<int64_t>(bits);
  }
};

// The route check. `repeated` says whether another slot of the token holds the same id.
AFD_INLINE bool valid_slot(const Ids& ids, int64_t id, bool repeated, int num_experts) {
  return ids.in_range(id, num_experts) && (id < 0 || !repeated);
}

// A set of FFN ranks. No token goes to all 64, so that set marks one with an invalid route.
using RankSet = uint64_t;
constexpr RankSet kInvalidRoute = ~RankSet{0};

AFD_INLINE int count_of(RankSet set) {
#ifdef __CUDA_ARCH__
  return __popcll(set);
#else
  return __builtin_popcountll(set);
#endif
}

// The route check of a whole token by one thread. Gives its FFN ranks, or kInvalidRoute and the id at fault.
AFD_INLINE RankSet destinations_of(const Ids& ids, int64_t token, const Shape& shape, int64_t& last_id) {
  const uint32_t local_experts = shape.local_experts();
  int32_t seen[kMaxTopK];
  RankSet destinations = 0;
  // Unrolled, so that a GPU keeps `seen` in registers. In memory it costs 0.3 µs a slot.
  AFD_UNROLLED for (int k = 0; k < kMaxTopK; ++k) {
    if (k == shape.top_k) break;
    const int32_t id = seen[k] = last_id = ids[token * shape.top_k + k];
    bool repeated = false;
    AFD_UNROLLED for (int earlier = 0; earlier < k; ++earlier) repeated |= seen[earlier] == id;
    if (!valid_slot(ids, last_id, repeated, shape.num_experts)) return kInvalidRoute;
    if (id >= 0) destinations |= RankSet{1} << id / local_experts;
  }
  return destinations;
}

// A slot as one FFN rank sees it: its local expert or -1, and its place once the token's slots at that rank have
// been moved to the front, in order.
AFD_INLINE constexpr uint32_t route_word(int local_expert, int place) { return (local_expert & 0xffff) | place << 16; }
AFD_INLINE int expert_of(uint32_t word) { return static_cast<int16_t>(word); }
AFD_INLINE int place_of(uint32_t word) { return word >> 16; }

// The group in which a slot gets a batch row, or a negative number. The token layout has one group, in which a
// token's first slot gets the row.
AFD_INLINE int group_of(uint32_t word, bool by_token) {
  return by_token ? (word < kMaxExperts ? 0 : -1) : expert_of(word);
}

}  // namespace afd
