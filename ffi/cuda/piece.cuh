// A warp's piece of a row, held in registers.
#pragma once

#include "core/layout.h"
#include "core/numbers.h"
#include "cuda/span.cuh"

namespace afd::gpu {

// A word of a small box, or of a route, holds this until its data arrives.
constexpr uint32_t kEmpty = kAllOnes;

AFD_DEVICE uint4 splat(uint32_t word) { return {word, word, word, word}; }
AFD_DEVICE bool has_empty_word(uint4 v) { return max(max(v.x, v.y), max(v.z, v.w)) == kEmpty; }

// Data that looks empty is NaN in every type, and it travels as another NaN.
AFD_DEVICE uint32_t never_empty(uint32_t word) { return word == kEmpty ? 0x7fffffff : word; }
AFD_DEVICE uint4 never_empty(uint4 v) {
  return {never_empty(v.x), never_empty(v.y), never_empty(v.z), never_empty(v.w)};
}

template <int kVectors>
struct Piece {
  static constexpr int kScales = kVectors * kWarpBytes / kScaleColumns;

  uint4 vectors[kVectors];
  uint32_t scale;  // with FP8: one of the piece's scales, in the first lanes

  AFD_DEVICE static int byte(int piece, int v) { return (piece * kVectors + v) * kWarpBytes + lane() * 16; }
  AFD_DEVICE static int scale_index(int piece) { return piece * kScales + lane(); }
  AFD_DEVICE static bool has_scale(const Layout& l, int piece) {
    return lane() < kScales && scale_index(piece) < l.scales;
  }
  AFD_DEVICE static uint32_t* scale_in(const Layout& l, char* box_row, int piece) {
    return reinterpret_cast<uint32_t*>(box_row + l.scales_at()) + scale_index(piece);
  }

  AFD_DEVICE static Piece filled(uint32_t word) {
    Piece p;
    for (uint4& v : p.vectors) v = splat(word);
    p.scale = word;
    return p;
  }

  // Arrays have no padding, so an FP8 row may be aligned to 8 bytes only.
  AFD_DEVICE static Piece from_array(const Layout& l, const char* rows, const uint32_t* scales, int64_t row,
                                     int piece) {
    Piece p = filled(0);
    for (int v = 0; v < kVectors; ++v) {
      const int at = byte(piece, v);
      const char* from = rows + row * l.row_bytes + at;
      if (l.row_bytes % 16 == 0) {
        if (at < l.row_bytes) p.vectors[v] = load_once(from);
      } else if (at < l.row_bytes) {
        const uint2 low = load8(from), high = at + 8 < l.row_bytes ? load8(from + 8) : uint2{};
        p.vectors[v] = {low.x, low.y, high.x, high.y};
      }
    }
    if (has_scale(l, piece)) p.scale = load4(scales + row * l.scales + scale_index(piece));
    return p;
  }

  AFD_DEVICE void to_array(const Layout& l, char* rows, uint32_t* scales, int64_t row, int piece) const {
    char* to = rows + row * l.row_bytes;
    if (l.row_bytes % 16 == 0) {
      for (int v = 0; v < kVectors; ++v)
        if (byte(piece, v) < l.row_bytes) *reinterpret_cast<uint4*>(to + byte(piece, v)) = vectors[v];
    } else {
      for (int v = 0; v < kVectors; ++v) {
        uint2* halves = reinterpret_cast<uint2*>(to + byte(piece, v));
        if (byte(piece, v) < l.row_bytes) halves[0] = {vectors[v].x, vectors[v].y};
        if (byte(piece, v) + 8 < l.row_bytes) halves[1] = {vectors[v].z, vectors[v].w};
      }
    }
    if (has_scale(l, piece)) scales[row * l.scales + scale_index(piece)] = scale;
  }

  // Relaxed loads are enough: either each word is checked, or the row's flag has been acquired.
  AFD_DEVICE static Piece from_box(const Layout& l, char* row, int piece) {
    Piece p = filled(0);
    for (int v = 0; v < kVectors; ++v)
      if (byte(piece, v) < l.row_bytes) p.vectors[v] = load_shared_words(row + byte(piece, v));
    if (has_scale(l, piece)) p.scale = load_relaxed(scale_in(l, row, piece));
    return p;
  }

  // Relaxed stores are enough: either each word marks its own arrival, or a release follows.
  AFD_DEVICE void to_box(const Layout& l, char* row, int piece) const {
    for (int v = 0; v < kVectors; ++v)
      if (byte(piece, v) < l.row_bytes) store_shared_words(row + byte(piece, v), vectors[v]);
    if (has_scale(l, piece)) store_relaxed(scale_in(l, row, piece), scale);
  }

  // Makes a small box ready for its next use. The sender writes there again only after a later kernel of this
  // rank has answered, and the end of this kernel is a system-scope fence.
  AFD_DEVICE static void rearm(const Layout& l, char* row, int piece) { filled(kEmpty).to_box(l, row, piece); }

  AFD_DEVICE Piece for_sending() const {
    Piece p;
    for (int v = 0; v < kVectors; ++v) p.vectors[v] = never_empty(vectors[v]);
    p.scale = never_empty(scale);
    return p;
  }

  AFD_DEVICE bool arrived() const {
    bool empty = scale == kEmpty;
    for (const uint4& v : vectors) empty |= has_empty_word(v);
    return !empty;
  }
};

// The float32 sum of a lane's vectors.
template <class Codec, int kVectors>
struct Sum {
  float values[kVectors][4][2] = {};

  AFD_DEVICE void add(const uint4 (&vectors)[kVectors], float weight) {
    for (int v = 0; v < kVectors; ++v) {
      const uint32_t words[4] = {vectors[v].x, vectors[v].y, vectors[v].z, vectors[v].w};
      for (int w = 0; w < 4; ++w)
        for (int i = 0; i < Codec::kPerWord; ++i)
          values[v][w][i] = fmaf(weight, Codec::unpack(words[w], i), values[v][w][i]);
    }
  }

  AFD_DEVICE uint4 rounded(int v) const {
    const auto word = [&](int w) { return Codec::pack(values[v][w][0], values[v][w][1]); };
    return {word(0), word(1), word(2), word(3)};
  }
};

}  // namespace afd::gpu
