// Where things are in a window. docs/protocol.md has the picture.
#pragma once

#include <algorithm>

#include "core/sequence.h"

namespace afd {

constexpr size_t kLine = 128;

// Up to this many tokens and bytes from one sender, rows mark their own arrival and need no fence.
constexpr int kSmallTokens = 256;
constexpr int kSmallBytes = 1 << 20;

// The start of every window. One mailbox for each sender follows.
struct alignas(kLine) WindowHead {
  uint32_t bell, sleepers;  // how a CPU rank is woken
  alignas(kLine) int64_t barriers[2 * kMaxRanks];
};

// What one sender writes to one receiver in one exchange. Token t always goes to place t.
struct Box {
  Header* header;
  uint32_t* experts;  // [tokens, top_k] route words; towards FFN ranks only
  uint32_t* weights;  // [tokens, top_k]
  uint64_t* flags;    // [tokens], for `rows`
  char* rows;
  char* small_rows;
};

// The layout of a mailbox: all the boxes of one sender.
struct Layout {
  int32_t row_bytes;     // of a row's payload
  int32_t scales;        // FP8 scales that follow it
  int32_t stride;        // from row to row
  int32_t small_tokens;  // the most that a small exchange has, or 0 where there are none
  size_t routes_at, route_bytes, slots_at, small_at, rows_at, slot_bytes, mailbox_bytes;

  static Layout towards(bool ffn, const Shape& shape, bool has_small_path) {
    Layout l{};
    const size_t capacity = shape.capacity, route_slots = shape.depth + 1;
    const bool fp8 = ffn && shape.fp8;
    l.row_bytes = fp8 ? shape.hidden : shape.row_bytes();
    l.scales = fp8 ? ceil_div(shape.hidden, kScaleColumns) : 0;
    l.stride = round_up<int>(l.scales_at() + 4 * l.scales, kLine);
    // From the row in `dtype`, so that both directions choose alike.
    if (has_small_path) l.small_tokens = std::min({shape.capacity, kSmallTokens, kSmallBytes / shape.row_bytes()});
    l.routes_at = round_up(route_slots * sizeof(Header), kLine);
    l.route_bytes = ffn ? round_up(capacity * shape.top_k * 4, kLine) : 0;
    l.slots_at = l.routes_at + route_slots * 2 * l.route_bytes;
    l.small_at = round_up(capacity * 8, kLine);
    l.rows_at = l.small_at + size_t(l.small_tokens) * l.stride;
    l.slot_bytes = l.rows_at + (l.is_small(shape.capacity) ? 0 : capacity * l.stride);
    l.mailbox_bytes = l.slots_at + shape.depth * l.slot_bytes;
    return l;
  }

  AFD_INLINE int scales_at() const { return round_up(row_bytes, 16); }
  AFD_INLINE bool is_small(int tokens) const { return tokens <= small_tokens; }
  // With `sender` one past the last, the size of the window.
  AFD_INLINE size_t mailbox_at(int sender) const { return sizeof(WindowHead) + sender * mailbox_bytes; }

  AFD_INLINE Box box(char* mailbox, Cursor cursor) const {
    char* routes = mailbox + routes_at + cursor.route_slot * 2 * route_bytes;
    char* slot = mailbox + slots_at + cursor.row_slot * slot_bytes;
    return {reinterpret_cast<Header*>(mailbox) + cursor.route_slot,
            reinterpret_cast<uint32_t*>(routes),
            reinterpret_cast<uint32_t*>(routes + route_bytes),
            reinterpret_cast<uint64_t*>(slot),
            slot + rows_at,
            slot + small_at};
  }
  AFD_INLINE char* row(const Box& box, int token, bool small = false) const {
    return (small ? box.small_rows : box.rows) + int64_t{token} * stride;
  }
};

inline size_t window_bytes(const Shape& shape, bool ffn, bool has_small_path) {
  return Layout::towards(ffn, shape, has_small_path).mailbox_at(ffn ? shape.attention : shape.ffn);
}

}  // namespace afd
