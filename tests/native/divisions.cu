// Holds the GPU's short divisions against IEEE's, for every magnitude that a block of columns can have.
#include <cstdio>

#include "cuda/kernels.h"
#include "cuda/source.cuh"

using namespace afd;

__device__ unsigned long long agreed;

__global__ void compare(uint32_t end) {
  unsigned long long own = 0;
  for (uint32_t bits = blockIdx.x * blockDim.x + threadIdx.x; bits < end; bits += gridDim.x * blockDim.x) {
    const float largest = bits_as<float>(bits);
    own += bits_as<uint64_t>(gpu::quantizer_for(largest)) == bits_as<uint64_t>(Quantizer::for_largest(largest));
  }
  atomicAdd(&agreed, own);
}

int main() {
  constexpr uint32_t kInfinity = 0x7f800000;
  compare<<<256, 256>>>(kInfinity);
  unsigned long long count;
  gpu::check(cudaMemcpyFromSymbol(&count, agreed, sizeof count), "compare");
  printf("%llu wrong\n", kInfinity - count);
  return count != kInfinity;
}
