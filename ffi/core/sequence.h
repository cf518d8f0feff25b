// Sequence numbers: which exchange a call belongs to, and when a call is in order.
#pragma once

#include "core/shape.h"

namespace afd {

// An exchange's number and its places in the two rings, kept so that no kernel divides 64-bit numbers.
struct alignas(16) Cursor {
  uint64_t sequence;
  uint32_t row_slot;    // of `depth`
  uint32_t route_slot;  // of `depth + 1`: the spare one is being wiped while the others are in flight

  AFD_INLINE Cursor next(uint32_t depth) const {
    return {sequence + 1, row_slot + 1 == depth ? 0 : row_slot + 1, route_slot == depth ? 0 : route_slot + 1};
  }
  AFD_INLINE Cursor previous(uint32_t depth) const {
    return {sequence - 1, (row_slot ? row_slot : depth) - 1, route_slot ? route_slot - 1 : depth};
  }
  // What a row's flag holds once the row has arrived. Fresh memory, all zeros or all ones, never does.
  AFD_INLINE uint64_t flag() const { return sequence + 1; }
};

// Rule 1: exchange n + depth starts (dispatch, receive) only when n has finished (combine, reply).
AFD_INLINE bool may_start(uint64_t sequence, uint64_t finished, uint32_t depth) { return sequence - finished < depth; }

// Rule 2: what every sender tells every receiver in every exchange. Each word carries its own stamp, so the
// two need no order between them. A stamp may wrap, since a header is rewritten on every turn of its ring.
struct alignas(16) Header {
  uint64_t tokens_word, tag_word;

  AFD_INLINE static Header of(uint64_t sequence, int32_t tokens, int32_t tag) {
    const uint64_t high = uint64_t{stamp(sequence)} << 32;
    return {high | static_cast<uint32_t>(tokens), high | static_cast<uint32_t>(tag)};
  }
  AFD_INLINE bool belongs_to(uint64_t sequence) const {
    return tokens_word >> 32 == stamp(sequence) && tag_word >> 32 == stamp(sequence);
  }
  AFD_INLINE int32_t tokens() const { return static_cast<int32_t>(tokens_word); }
  AFD_INLINE int32_t tag() const { return static_cast<int32_t>(tag_word); }

  // Its top bits are 01, unlike those of fresh memory.
  AFD_INLINE static uint32_t stamp(uint64_t sequence) { return (sequence & 0x3fffffff) | 0x40000000; }
};

}  // namespace afd
