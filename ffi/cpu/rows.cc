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

constexpr int kChunkWords = 256;
constexpr int kRowsAtOnce = 4;

struct Partial {
  float low[kChunkWords], high[kChunkWords];
};

// Adds a fixed number of rows to a chunk in one flat loop, which every compiler vectorises. Partial sums go through
// memory only for tokens with more rows than that.
template <class Codec, int kRows, bool kFirst, bool kLast>
AFD_INLINE void add_rows(uint32_t* out, Partial& partial, const char* const* rows, const float* weights, int at,
                         int words) {
  const uint32_t* from[kRowsAtOnce];
  float by[kRowsAtOnce];
  for (int r = 0; r < kRows; ++r) from[r] = reinterpret_cast<const uint32_t*>(rows[r]) + at, by[r] = weights[r];
#pragma omp simd
  for (int i = 0; i < words; ++i) {
    float low = kFirst ? 0 : partial.low[i], high = kFirst ? 0 : partial.high[i];
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) {
      low = fmaf(by[r], Codec::unpack(from[r][i], 0), low);
      if (Codec::kPerWord == 2) high = fmaf(by[r], Codec::unpack(from[r][i], 1), high);
    }
    if (kLast) out[at + i] = Codec::pack(low, high);
    if (!kLast) partial.low[i] = low, partial.high[i] = high;
  }
}

template <class Codec, bool kFirst>
AFD_INLINE void add_last_rows(uint32_t* out, Partial& partial, const char* const* rows, const float* weights, int count,
                              int at, int words) {
  if (count == 1) add_rows<Codec, 1, kFirst, true>(out, partial, rows, weights, at, words);
  if (count == 2) add_rows<Codec, 2, kFirst, true>(out, partial, rows, weights, at, words);
  if (count == 3) add_rows<Codec, 3, kFirst, true>(out, partial, rows, weights, at, words);
  if (count == 4) add_rows<Codec, 4, kFirst, true>(out, partial, rows, weights, at, words);
}

template <class Codec>
AFD_INLINE void sum_row(char* row, const char* const* rows, const float* weights, int count, int bytes) {
  if (count == 0) return void(memset(row, 0, bytes));
  uint32_t* out = reinterpret_cast<uint32_t*>(row);
  Partial partial;
  if (count <= kRowsAtOnce) return add_last_rows<Codec, true>(out, partial, rows, weights, count, 0, bytes / 4);
  for (int at = 0; at < bytes / 4; at += kChunkWords) {
    const int words = std::min(kChunkWords, bytes / 4 - at);
    add_rows<Codec, kRowsAtOnce, true, false>(out, partial, rows, weights, at, words);
    int r = kRowsAtOnce;
    for (; count - r > kRowsAtOnce; r += kRowsAtOnce)
      add_rows<Codec, kRowsAtOnce, false, false>(out, partial, rows + r, weights + r, at, words);
    add_last_rows<Codec, false>(out, partial, rows + r, weights + r, count - r, at, words);
  }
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
