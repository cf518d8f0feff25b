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

constexpr AFD_INLINE Cache cache_for(bool small) { return small ? Cache::kKeep : Cache::kPassThrough; }

// `byte` is where in the row this lane's first vector is. With FP8, the first lanes also hold a scale each.
template <int kVectors, bool kFp8 = false>
struct Piece {
  static constexpr bool kHasScales = kFp8;
  static constexpr int kScales = kVectors * kWarpBytes / kScaleColumns;
  uint4 vectors[kVectors];
  uint32_t scale;

  AFD_DEVICE static bool has_vector(const Layout& l, int byte, int v) { return byte < l.row_bytes - v * kWarpBytes; }
  AFD_DEVICE static int scale_index(uint32_t byte) {
    return byte / kWarpBytes * (kWarpBytes / kScaleColumns) + threadIdx.x % kScales;
  }
  AFD_DEVICE static bool has_scale(const Layout& l, int byte) {
    return kFp8 && lane() < kScales && scale_index(byte) < l.scales;
  }
  AFD_DEVICE static uint32_t* scale_in(const Layout& l, char* box_row, int byte) {
    return reinterpret_cast<uint32_t*>(box_row + l.scales_at()) + scale_index(byte);
  }
  // Arrays have no padding, so an FP8 row may be aligned to 8 bytes only.
  AFD_DEVICE static bool aligned(const Layout& l) { return !kFp8 || l.row_bytes % 16 == 0; }
  AFD_DEVICE static size_t row_at(const Layout& l, uint32_t row) {
    return size_t{row} * static_cast<uint32_t>(l.row_bytes);
  }

  AFD_DEVICE static Piece filled(uint32_t word) {
    Piece p;
    for (uint4& v : p.vectors) v = splat(word);
    p.scale = word;
    return p;
  }

  // `column` points at `byte` of the array's first row. Vectors past the row's end are left undefined.
  AFD_DEVICE void read_array(const Layout& l, const char* column, const uint32_t* scales, int row, int byte,
                             Cache cache) {
    const char* from = column + row_at(l, row);
    if (aligned(l)) {
      for (int v = 0; v < kVectors; ++v)
        if (has_vector(l, byte, v)) vectors[v] = load_once(from + v * kWarpBytes, cache);
    } else {
      for (int v = 0; v < kVectors; ++v) {
        const uint2 low = has_vector(l, byte, v) ? load8(from + v * kWarpBytes) : uint2{};
        const uint2 high = has_vector(l, byte + 8, v) ? load8(from + v * kWarpBytes + 8) : uint2{};
        vectors[v] = {low.x, low.y, high.x, high.y};
      }
    }
    if (has_scale(l, byte)) scale = load4(scales + int64_t{row} * l.scales + scale_index(byte));
  }

  // A lane's place in the first row of an array.
  struct Column {
    char* data;
    char* scale;
    int scale_stride;  // 0 if the lane's scale is past the row's last

    AFD_DEVICE uint32_t* scale_of(uint32_t row) const {
      return reinterpret_cast<uint32_t*>(scale + size_t{row} * static_cast<uint32_t>(scale_stride));
    }
  };
  AFD_DEVICE static Column column_of(const Layout& l, char* rows, uint32_t* scales, int byte) {
    if (!kFp8) return {pinned(rows + byte)};
    return {pinned(rows + byte), pinned(reinterpret_cast<char*>(scales + scale_index(byte))),
            pinned(scale_index(byte) < l.scales ? 4 * l.scales : 0)};
  }

  template <bool kAligned = true>
  AFD_DEVICE void write_array(const Layout& l, Column column, int row, int byte, Cache cache) const {
    write_vectors<kAligned>(l, column, row, byte, cache);
    if (has_scale(l, byte)) *column.scale_of(row) = scale;
  }

  template <bool kAligned = true>
  AFD_DEVICE void write_vectors(const Layout& l, Column column, int row, int byte, Cache cache) const {
    char* to = column.data + row_at(l, row);
    for (int v = 0; v < kVectors; ++v) {
      uint2* halves = reinterpret_cast<uint2*>(to + v * kWarpBytes);
      if (kAligned && has_vector(l, byte, v)) store_once(halves, vectors[v], cache);
      if (!kAligned && has_vector(l, byte, v)) halves[0] = {vectors[v].x, vectors[v].y};
      if (!kAligned && has_vector(l, byte + 8, v)) halves[1] = {vectors[v].z, vectors[v].w};
    }
  }

  // To the rows that the first `lanes` lanes name. A piece has few scales, so one store serves several rows.
  AFD_DEVICE void scatter_scales(Column column, int row, int lanes) const {
    const uint32_t value = __shfl_sync(kAllLanes, scale, lane() % kScales);
    int first = 0;
    AFD_ROLLED do {
      const int to = __shfl_sync(kAllLanes, row, first + lane() / kScales);
      if (to >= 0 && column.scale_stride) *column.scale_of(to) = value;
    }
    while ((first += kLanes / kScales) < lanes);
  }

  // Relaxed loads are enough: either each word is checked, or the row's flag has been acquired. Vectors past the
  // row's end are left as they were.
  AFD_DEVICE void read_box(const Layout& l, char* row, int byte) {
    read_vectors(l, row, byte);
    if (has_scale(l, byte)) scale = load_relaxed(scale_in(l, row, byte));
  }

  AFD_DEVICE void read_vectors(const Layout& l, char* row, int byte) {
    for (int v = 0; v < kVectors; ++v)
      if (has_vector(l, byte, v)) vectors[v] = load_shared_words(row + byte + v * kWarpBytes);
  }

  // Relaxed stores are enough: either each word marks its own arrival, or a release follows.
  AFD_DEVICE void write_box(const Layout& l, char* row, int byte, bool small) const {
    for (int v = 0; v < kVectors; ++v) {
      if (has_vector(l, byte, v))
        (small ? store_shared_words : store_held_words)(row + byte + v * kWarpBytes, vectors[v]);
    }
    if (has_scale(l, byte)) store_relaxed(scale_in(l, row, byte), scale);
  }

  // Once the warp has used what it read: marks a small row empty again, or spares a large one its trip to memory.
  // The sender writes here next only after this kernel has ended and a later one has answered it. No fence orders the
  // two writes: both go to this GPU's L2, and a kernel's writes are there when it ends (docs/protocol.md).
  AFD_DEVICE static void leave_box(const Layout& l, char* row, int byte, bool small) {
    if (small) return filled(kEmpty).write_box(l, row, byte, true);
    __syncwarp();  // orders every lane's loads before the discard
    const int line = byte + lane() * (kLine - 16);
    if (lane() < kVectors * kWarpBytes / kLine && line + kLine <= l.row_bytes) discard_line(row + line);
  }

  AFD_DEVICE void avoid_empty_words() {
    for (uint4& v : vectors) v = never_empty(v);
    if (kFp8) scale = never_empty(scale);
  }

  AFD_DEVICE bool arrived() const {
    bool empty = kFp8 && scale == kEmpty;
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

  AFD_DEVICE Piece<kVectors> rounded() const {
    Piece<kVectors> piece;
    for (int v = 0; v < kVectors; ++v) {
      const auto word = [&](int w) { return Codec::pack(values[v][w][0], values[v][w][1]); };
      piece.vectors[v] = {word(0), word(1), word(2), word(3)};
    }
    return piece;
  }
};

}  // namespace afd::gpu
