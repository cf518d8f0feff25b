// A token's route, with one slot in each lane.
#pragma once

#include "cuda/piece.cuh"

namespace afd::gpu {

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

  // As from `destinations_of`.
  AFD_DEVICE RankSet destinations(int64_t& id_at_fault) const {
    id_at_fault = __shfl_sync(kAllLanes, id, __ffs(invalid_slots) - 1);
    const RankSet own = owner < 0 ? 0 : RankSet{1} << owner;
    const uint32_t low = __reduce_or_sync(kAllLanes, uint32_t(own)),
                   high = __reduce_or_sync(kAllLanes, uint32_t(own >> 32));
    return invalid_slots ? kInvalidRoute : RankSet{high} << 32 | low;
  }

  // Whether the token goes to FFN rank `f`. That rank gets a word for every slot, so it knows how many to wait for.
  AFD_DEVICE bool write(const Endpoint& e, const Box& box, int f, int token, uint32_t weight) const {
    const int slot = token * e.shape.top_k + lane();
    const uint32_t here = slots_at(f);
    const int before = __popc(here & ((1u << lane()) - 1));
    const uint32_t word = owner == f ? route_word(static_cast<int>(id) - f * e.local_experts, before)
                                     : route_word(-1, __popc(here) + lane() - before);
    if (lane() < e.shape.top_k) {
      store_relaxed(box.experts + slot, word);  // relaxed: each word marks its own arrival
      // No word may be sent that its receiver does not wait for: it could land after that word has been wiped.
      if (owner == f) store_relaxed(box.weights + slot, never_empty(weight));
    }
    return here;
  }
};

}  // namespace afd::gpu
