// The CPU backend's loops over rows, compiled for each width of vector.
#pragma once

#include "core/shape.h"

namespace afd::cpu {

// out = the sum of weights[i] * rows[i], in float32 and in order.
void weighted_sum(const Shape& shape, char* out, const char* const* rows, const float* weights, int count);

void quantize(const Shape& shape, char* out, float* scales, const char* row);

}  // namespace afd::cpu
