// The settings that all ranks of an exchange agree on, and their limits.
#pragma once

#include "core/portable.h"

namespace afd {

constexpr int kMaxRanks = 64;  // of one role, so a set of ranks is one 64-bit mask
constexpr int kMaxTopK = 32;   // one lane of a warp for each slot
constexpr int kMaxExperts = 4096;
constexpr int kMaxHidden = 32768;
constexpr int kMaxDepth = 64;
constexpr int kMaxBlocks = 256;
constexpr int kScaleColumns = 128;  // columns that share an FP8 scale

enum class Dtype : int32_t { kBfloat16, kFloat16, kFloat32 };

// Ranks are numbered through both roles: attention first, then FFN.
struct Shape {
  int32_t attention, ffn;
  int32_t hidden, num_experts, top_k, capacity, depth;
  Dtype dtype;
  bool fp8;

  AFD_INLINE int ranks() const { return attention + ffn; }
  AFD_INLINE bool is_ffn(int rank) const { return rank >= attention; }
  AFD_INLINE int local_experts() const { return ceil_div(num_experts, ffn); }
  // Of a row in `dtype`.
  AFD_INLINE int row_bytes() const { return hidden * (dtype == Dtype::kFloat32 ? 4 : 2); }
};

}  // namespace afd
