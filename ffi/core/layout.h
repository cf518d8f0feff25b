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

// What one sender writes to one receiver in one exchange, beside the rows. Token t always goes to place t.
struct Box {
  Header* header;
  uint32_t* experts;  // [tokens, top_k] route words; towards FFN ranks only
  uint32_t* weights;  // [tokens, top_k]
  uint64_t* flags;    // [tokens], for large rows
};

// The layout of a mailbox: all the boxes of one sender. It has a ring each of headers, small rows, routes, and
// large rows with their flags.
struct Layout {
  static constexpr uint32_t kSmallAt = round_up((kMaxDepth + 1) * sizeof(Header), kLine);

  int32_t row_bytes;     // of a row's payload
  int32_t scales;        // FP8 scales that follow it
  int32_t stride;        // from row to row
  int32_t small_tokens;  // the most that a small exchange has, or 0 where there are none
  size_t routes_at, route_bytes, large_at, flag_bytes, large_bytes, mailbox_bytes;

  static Layout towards(bool ffn, const Shape& shape, bool has_small_path) {
    Layout l{};
    const size_t capacity = shape.capacity, depth = shape.depth;
    const bool fp8 = ffn && shape.fp8;
    l.row_bytes = fp8 ? shape.hidden : shape.row_bytes();
    l.scales = fp8 ? ceil_div(shape.hidden, kScaleColumns) : 0;
    l.stride = round_up<int>(l.scales_at() + 4 * l.scales, kLine);
    // From the row in `dtype`, so that both directions choose alike.
    if (has_small_path) l.small_tokens = std::min({shape.capacity, kSmallTokens, kSmallBytes / shape.row_bytes()});
    l.routes_at = kSmallAt + depth * l.small_tokens * l.stride;
    l.route_bytes = ffn ? round_up(capacity * shape.top_k * 4, kLine) : 0;
    l.large_at = l.routes_at + (depth + 1) * 2 * l.route_bytes;
    l.flag_bytes = round_up(capacity * 8, kLine);
    l.large_bytes = l.is_small(shape.capacity) ? 0 : l.flag_bytes + capacity * l.stride;
    l.mailbox_bytes = l.large_at + depth * l.large_bytes;
    return l;
  }

  AFD_INLINE int scales_at() const { return round_up(row_bytes, 16); }
  AFD_INLINE bool is_small(int tokens) const { return tokens <= small_tokens; }
  // With `sender` one past the last, the size of the window.
  AFD_INLINE size_t mailbox_at(int sender) const { return sizeof(WindowHead) + sender * mailbox_bytes; }

  AFD_INLINE Box box(char* mailbox, Cursor cursor) const {
    char* routes = mailbox + routes_at + cursor.route_slot * 2 * route_bytes;
    char* large = mailbox + large_at + cursor.row_slot * large_bytes;
    return {reinterpret_cast<Header*>(mailbox) + cursor.route_slot, reinterpret_cast<uint32_t*>(routes),
            reinterpret_cast<uint32_t*>(routes + route_bytes), reinterpret_cast<uint64_t*>(large)};
  }
  // From the start of the mailbox.
  AFD_INLINE size_t row_at(Cursor cursor, uint32_t token, bool small = false) const {
    if (small) return kSmallAt + (cursor.row_slot * small_tokens + token) * stride;
    return large_at + cursor.row_slot * large_bytes + flag_bytes + size_t{token} * static_cast<uint32_t>(stride);
  }
};

inline size_t window_bytes(const Shape& shape, bool ffn, bool has_small_path) {
  return Layout::towards(ffn, shape, has_small_path).mailbox_at(ffn ? shape.attention : shape.ffn);
}

}  // namespace afd
