#include "cpu/rows.h"

#include <algorithm>

#include "core/numbers.h"

// The loader picks the widest clone that the CPU has. Sanitizers are not ready that early.
#if !defined(__x86_64__) || !defined(__GLIBC__) || defined(AFD_SANITIZE)
#define AFD_CLONES
#elif __GNUC__ >= 12 || __clang_major__ >= 19
#define AFD_CLONES __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define AFD_CLONES __attribute__((target_clones("avx512f", "fma", "default")))
#endif

namespace afd::cpu {
namespace {

// Few enough words for the sums to stay in registers.
template <class Codec, int kWords>
AFD_INLINE void sum_words(char* __restrict out, const char* const* rows, const float* weights, int count, int at) {
  float low[kWords] = {}, high[kWords] = {};
  for (int r = 0; r < count; ++r) {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(rows[r] + at);
    const float weight = weights[r];
#pragma omp simd
    for (int i = 0; i < kWords; ++i) {
      low[i] = fmaf(weight, Codec::unpack(words[i], 0), low[i]);
      if (Codec::kPerWord == 2) high[i] = fmaf(weight, Codec::unpack(words[i], 1), high[i]);
    }
  }
  uint32_t* words = reinterpret_cast<uint32_t*>(out + at);
#pragma omp simd
  for (int i = 0; i < kWords; ++i) words[i] = Codec::pack(low[i], high[i]);
}

template <class Codec>
AFD_INLINE void sum_row(char* out, const char* const* rows, const float* weights, int count, int bytes) {
  int at = 0;
  for (; at + 256 <= bytes; at += 256) sum_words<Codec, 64>(out, rows, weights, count, at);
  for (; at < bytes; at += 16) sum_words<Codec, 4>(out, rows, weights, count, at);
}

template <class Codec>
AFD_INLINE void quantize_row(char* __restrict out, float* scales, const char* __restrict row, int hidden) {
  constexpr int kWordsPerPair = 2 / Codec::kPerWord;
  for (int at = 0; at < hidden; at += kScaleColumns) {
    const int pairs = std::min(kScaleColumns, hidden - at) / 2;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(row) + at / Codec::kPerWord;
    float low[kScaleColumns / 2], high[kScaleColumns / 2];
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < pairs; ++i) {
      low[i] = Quantizer::infinity_to_nan(Codec::unpack(words[i * kWordsPerPair], 0));
      high[i] = Quantizer::infinity_to_nan(Codec::unpack(words[i * kWordsPerPair + kWordsPerPair - 1], 1));
      largest = Quantizer::larger(Quantizer::larger(largest, low[i]), high[i]);
    }
    const Quantizer quantizer = Quantizer::for_largest(largest);
    scales[at / kScaleColumns] = quantizer.scale;
    uint16_t* packed = reinterpret_cast<uint16_t*>(out + at);
    for (int i = 0; i < pairs; ++i) packed[i] = quantizer.pack(low[i], high[i]);
  }
}

AFD_CLONES void weighted_sum_clones(const Shape& shape, char* out, const char* const* rows, const float* weights,
                                    int count) {
  if (shape.dtype == Dtype::kBfloat16) sum_row<Bfloat16>(out, rows, weights, count, shape.row_bytes());
  if (shape.dtype == Dtype::kFloat16) sum_row<Float16>(out, rows, weights, count, shape.row_bytes());
  if (shape.dtype == Dtype::kFloat32) sum_row<Float32>(out, rows, weights, count, shape.row_bytes());
}

AFD_CLONES void quantize_clones(const Shape& shape, char* out, float* scales, const char* row) {
  if (shape.dtype == Dtype::kBfloat16) quantize_row<Bfloat16>(out, scales, row, shape.hidden);
  if (shape.dtype == Dtype::kFloat16) quantize_row<Float16>(out, scales, row, shape.hidden);
  if (shape.dtype == Dtype::kFloat32) quantize_row<Float32>(out, scales, row, shape.hidden);
}

}  // namespace

void weighted_sum(const Shape& shape, char* out, const char* const* rows, const float* weights, int count) {
  weighted_sum_clones(shape, out, rows, weights, count);
}

void quantize(const Shape& shape, char* out, float* scales, const char* row) {
  quantize_clones(shape, out, scales, row);
}

}  // namespace afd::cpu
