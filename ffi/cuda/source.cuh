// How a piece of x is read, and made ready to travel.
#pragma once

#include "cuda/piece.cuh"

namespace afd::gpu {

// A piece of x that travels as it is.
template <int kPieceVectors, bool kFp8>
struct Verbatim {
  static constexpr int kVectors = kPieceVectors;
  Piece<kVectors, kFp8> piece;

  AFD_DEVICE Verbatim(const Endpoint& e, const DispatchArgs& args, int token, int byte, Cache cache) {
    piece.read_array(e.out, args.x + byte, args.scales, token, byte, cache);
  }
  AFD_DEVICE Piece<kVectors, kFp8> finish() const { return piece; }
};

// Quantizer's first two steps on a whole word, which for 16-bit types halves their instructions.
template <class Codec>
struct Wordwise {
  using Pair = std::conditional_t<std::is_same_v<Codec, Bfloat16>, __nv_bfloat162, __half2>;

  AFD_DEVICE static uint32_t infinity_to_nan(uint32_t word) {
    if (Codec::kPerWord == 1) return bits_as<uint32_t>(Quantizer::infinity_to_nan(bits_as<float>(word)));
    return bits_as<uint32_t>(__hfma2(bits_as<Pair>(word), bits_as<Pair>(0u), bits_as<Pair>(word)));
  }
  AFD_DEVICE static uint32_t larger(uint32_t largest, uint32_t word) {
    if (Codec::kPerWord == 1)
      return bits_as<uint32_t>(Quantizer::larger(bits_as<float>(largest), bits_as<float>(word)));
    return bits_as<uint32_t>(__hmax2(bits_as<Pair>(largest), __habs2(bits_as<Pair>(word))));
  }
};

// The same bits as Quantizer::for_largest, without a division's branches for operands that cannot occur here.
AFD_DEVICE Quantizer quantizer_for(float largest) {
  constexpr float kLargest = Quantizer::kLargest, kShrink = 0x1p-10f;  // so that the reciprocal is normal too
  const auto quotient = [](float a, float b, float reciprocal) {
    const float guess = a * reciprocal;
    return fmaf(fmaf(-b, guess, a), reciprocal, guess);
  };
  largest = Quantizer::larger(Quantizer::kLeastLargest, largest);
  const float shrunk = largest * kShrink, rough = rough_reciprocal(shrunk);
  return {quotient(largest, kLargest, 1 / kLargest), quotient(kLargest * kShrink, shrunk, quotient(1, shrunk, rough))};
}

// A piece of x that travels as FP8. A lane has 16 columns for each vector that it sends, so 8 lanes share a scale.
template <class Codec, int kPieceVectors>
struct Quantized {
  static constexpr int kVectors = kPieceVectors;
  static constexpr int kLoads = 4 / Codec::kPerWord;
  static constexpr int kLanesPerScale = kScaleColumns / 16;
  static_assert(kVectors <= kLanesPerScale);
  uint4 raw[kVectors][kLoads] = {};

  AFD_DEVICE Quantized(const Endpoint& e, const DispatchArgs& args, int64_t token, int byte, Cache) {
    const char* from = pinned(args.x + (token * e.shape.hidden + byte) * kLoads);
    const int rest = pinned((e.shape.hidden - byte) * kLoads);
    for (int v = 0; v < kVectors; ++v)
      for (int i = 0; i < kLoads; ++i)
        if (const int at = v * kWarpBytes * kLoads + 16 * i; at < rest) raw[v][i] = load16(from + at);
  }

  AFD_DEVICE uint32_t word(int v, int w) const {
    const uint4 from = raw[v][w / 4];
    const uint32_t words[4] = {from.x, from.y, from.z, from.w};
    return Wordwise<Codec>::infinity_to_nan(words[w % 4]);
  }
  AFD_DEVICE float column(int v, int c) const {
    return Codec::unpack(word(v, c / Codec::kPerWord), c % Codec::kPerWord);
  }

  // Of the columns that share a scale with this lane's.
  AFD_DEVICE float largest_in(int v) const {
    uint32_t own = 0;
    AFD_UNROLLED for (int w = 0; w < 4 * kLoads; ++w) own = Wordwise<Codec>::larger(own, word(v, w));
    float largest = fmaxf(Codec::unpack(own, 0), Codec::unpack(own, 1));
    AFD_UNROLLED for (int step = 1; step < kLanesPerScale; step *= 2) {
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, step));
    }
    return largest;
  }

  AFD_DEVICE Piece<kVectors, true> finish() const {
    // Divisions are dear, so the lanes that share scales do those of one vector each.
    float largest = 0;
    AFD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      if (const float found = largest_in(v); lane() % kVectors == v) largest = found;
    }
    const Quantizer own = quantizer_for(largest);
    Piece<kVectors, true> piece;
    piece.scale = bits_as<uint32_t>(__shfl_sync(kAllLanes, own.scale, lane() % 4 * kLanesPerScale + lane() / 4));
    AFD_UNROLLED for (int v = 0; v < kVectors; ++v) {
      const Quantizer quantizer{.inverse =
                                    kVectors == 1 ? own.inverse : __shfl_sync(kAllLanes, own.inverse, v, kVectors)};
      const auto pair = [&](int c) { return quantizer.pack(column(v, c), column(v, c + 1)); };
      const auto four = [&](int c) { return pair(c) | pair(c + 2) << 16; };
      piece.vectors[v] = {four(0), four(4), four(8), four(12)};
    }
    return piece;
  }
};

// The same for very few tokens: a warp has just the columns of one scale, so that their way is the shortest. The row is
// tiled as if it were `kStretch` times as long.
constexpr int kStretch = kWarpBytes / kScaleColumns;

template <class Codec>
struct Sliver {
  static constexpr int kVectors = 1;
  static constexpr int kWords = kStretch / Codec::kPerWord;
  uint4 raw{};

  struct Part {
    uint32_t word, scale;

    AFD_DEVICE void avoid_empty_words() {}  // a product's NaN has a clear sign bit, so none looks empty
    // Relaxed: each word marks its own arrival. The receiver waits for the whole of the last vector.
    AFD_DEVICE void write_box(const Layout& l, char* row, uint32_t byte, bool) const {
      const int column = byte / kStretch;
      if (column < l.scales_at()) store_relaxed(reinterpret_cast<uint32_t*>(row + column), word);
      if (column < l.row_bytes && lane() == 0)
        store_relaxed(reinterpret_cast<uint32_t*>(row + l.scales_at()) + byte / kWarpBytes, scale);
    }
  };

  AFD_DEVICE Sliver(const Endpoint& e, const DispatchArgs& args, int64_t token, uint32_t byte, Cache) {
    const int column = byte / kStretch;
    const char* from = args.x + (token * e.shape.hidden + column) * (4 / Codec::kPerWord);
    if (column >= e.shape.hidden) return;
    if constexpr (kWords == 4) raw = load16(from);
    if constexpr (kWords == 2) raw = bits_as<uint4>(ulonglong2{bits_as<uint64_t>(load8(from)), 0});
  }

  AFD_DEVICE Part finish() const {
    uint32_t words[4] = {raw.x, raw.y, raw.z, raw.w}, own = 0;
    AFD_UNROLLED for (int w = 0; w < kWords; ++w) {
      own = Wordwise<Codec>::larger(own, words[w] = Wordwise<Codec>::infinity_to_nan(words[w]));
    }
    // Magnitudes are in the same order as their bits.
    const uint32_t largest = bits_as<uint32_t>(fmaxf(Codec::unpack(own, 0), Codec::unpack(own, 1)));
    const Quantizer quantizer = quantizer_for(bits_as<float>(__reduce_max_sync(kAllLanes, largest)));
    const auto column = [&](int c) { return Codec::unpack(words[c / Codec::kPerWord], c % Codec::kPerWord); };
    return {quantizer.pack(column(0), column(1)) | quantizer.pack(column(2), column(3)) << 16,
            bits_as<uint32_t>(quantizer.scale)};
  }
};

// Calls `f` with the type of source that suits a dispatch.
template <int kVectors, class F>
auto with_source(const Shape& shape, bool quantize, F f) {
  if (quantize)
    return with_codec(shape.dtype,
                      [&]<class Codec>(Codec) { return f(std::type_identity<Quantized<Codec, kVectors>>{}); });
  return shape.fp8 ? f(std::type_identity<Verbatim<kVectors, true>>{})
                   : f(std::type_identity<Verbatim<kVectors, false>>{});
}

}  // namespace afd::gpu
