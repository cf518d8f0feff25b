// Conversions between float32 and the types that travel, one 32-bit word at a time. All round to nearest
// even. The host's versions have no branches, so that compilers vectorise the loops around them.
#pragma once

#include <cmath>
#include <cstring>

#include "core/shape.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#endif

namespace afd {

// A NaN in every type. Rows that cannot be right are filled with it.
constexpr uint32_t kAllOnes = 0xffffffff;

template <class To, class From>
AFD_INLINE To bits_as(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

AFD_INLINE uint32_t select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

// The exponent and mantissa of a float32 magnitude in a narrower format. It may be past that format's range.
template <int kMantissa, int kBias>
AFD_INLINE uint32_t narrow_magnitude(uint32_t magnitude) {
  constexpr int kDropped = 23 - kMantissa;
  const uint32_t rounded = magnitude + (1u << (kDropped - 1)) - 1 + (magnitude >> kDropped & 1);
  const uint32_t normal = (rounded - ((127u - kBias) << 23)) >> kDropped;
  // Adding a number whose last place is the smallest subnormal makes the adder do the rounding.
  constexpr uint32_t kAnchor = (128u - kBias + kDropped) << 23;
  const uint32_t subnormal = bits_as<uint32_t>(bits_as<float>(magnitude) + bits_as<float>(kAnchor)) - kAnchor;
  return select(magnitude < (128u - kBias) << 23, subnormal, normal);
}

struct Bfloat16 {
  static constexpr int kPerWord = 2;

  AFD_INLINE static float unpack(uint32_t word, int i) { return bits_as<float>(i ? word & 0xffff0000 : word << 16); }
  AFD_INLINE static uint32_t pack(float low, float high) {
#ifdef __CUDA_ARCH__
    return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
#else
    return rounded(low) >> 16 | (rounded(high) & 0xffff0000);
#endif
  }
  AFD_INLINE static uint32_t rounded(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    return select(value != value, 0x7fff0000, bits + 0x7fff + (bits >> 16 & 1));
  }
};

struct Float16 {
  static constexpr int kPerWord = 2;

  AFD_INLINE static float unpack(uint32_t word, int i) {
    const uint32_t half = i ? word >> 16 : word & 0xffff;
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(half));
#else
    const uint32_t magnitude = half & 0x7fff;
    const uint32_t normal = (magnitude << 13) + select(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    // Through an integer, because XLA's threads flush subnormal floats to zero.
    const uint32_t subnormal = bits_as<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24f);
    return bits_as<float>(select(magnitude < 0x400, subnormal, normal) | (half & 0x8000) << 16);
#endif
  }
  AFD_INLINE static uint32_t pack(float low, float high) {
#ifdef __CUDA_ARCH__
    return bits_as<uint32_t>(__floats2half2_rn(low, high));
#else
    return narrow(low) | narrow(high) << 16;
#endif
  }
  AFD_INLINE static uint32_t narrow(float value) {
    const uint32_t bits = bits_as<uint32_t>(value), magnitude = narrow_magnitude<10, 15>(bits & 0x7fffffff);
    return select(value != value, 0x7fff, select(magnitude > 0x7c00, 0x7c00, magnitude) | (bits >> 16 & 0x8000));
  }
};

struct Float32 {
  static constexpr int kPerWord = 1;

  AFD_INLINE static float unpack(uint32_t word, int) { return bits_as<float>(word); }
  AFD_INLINE static uint32_t pack(float only, float) { return bits_as<uint32_t>(only); }
};

// Calls `f` with the codec of `dtype`.
template <class F>
inline __attribute__((always_inline)) auto with_codec(Dtype dtype, F&& f) {
  if (dtype == Dtype::kBfloat16) return f(Bfloat16{});
  return dtype == Dtype::kFloat16 ? f(Float16{}) : f(Float32{});
}

// Quantizes one block of columns to FP8 (E4M3). Its largest finite magnitude becomes 448. E4M3 has no
// infinity, so values that are not finite become NaN, and they leave the scale of the others alone.
struct Quantizer {
  static constexpr float kLargest = 448, kLeastLargest = 0x1p-100f;  // the second keeps both factors normal
  float scale, inverse;

  // Every value goes through this first. Adding value * 0 changes nothing else, not even the sign of zero.
  AFD_INLINE static float infinity_to_nan(float value) { return fmaf(value, 0.0f, value); }

  // Passes over a NaN.
  AFD_INLINE static float larger(float largest, float value) {
#ifdef __CUDA_ARCH__
    return fmaxf(largest, fabsf(value));
#else
    return fabsf(value) > largest ? fabsf(value) : largest;
#endif
  }

  AFD_INLINE static Quantizer for_largest(float largest) {
    largest = larger(kLeastLargest, largest);
    return {largest / kLargest, kLargest / largest};
  }

  AFD_INLINE uint32_t pack(float low, float high) const {
#ifdef __CUDA_ARCH__
    return __nv_cvt_float2_to_fp8x2({low * inverse, high * inverse}, __NV_SATFINITE, __NV_E4M3);
#else
    return narrow(low * inverse) | narrow(high * inverse) << 8;
#endif
  }
  AFD_INLINE static uint32_t narrow(float value) {
    const uint32_t bits = bits_as<uint32_t>(value);
    return select(value != value, 0x7f, narrow_magnitude<3, 7>(bits & 0x7fffffff) | (bits >> 24 & 0x80));
  }
};

}  // namespace afd
