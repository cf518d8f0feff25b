// All the inline PTX. Every access is volatile, so loads are issued where they are written and their latencies overlap.
#pragma once

#include <cstdint>

namespace afd::gpu {

// Makes the compiler work a value out here and keep it. Left alone, it moves such work to the value's uses, which
// come after a wait, when every instruction counts.
template <class T>
__device__ __forceinline__ T* pinned(T* p) {
  asm volatile("" : "+l"(p));
  __builtin_assume(__isGlobal(p));
  return p;
}

__device__ __forceinline__ int pinned(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

// The arrays of a large exchange only pass through L2, so that they leave it to the boxes.
enum class Cache { kKeep, kPassThrough };

__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

// Of data that no one writes during the kernel, and that this SM reads once.
__device__ __forceinline__ uint4 load_once(const void* p, Cache cache) {
  uint4 v;
  if (cache == Cache::kKeep) {
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p));
  } else {
    asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(p), "l"(evict_first()));
  }
  return v;
}

// Of data that no one reads during the kernel.
__device__ __forceinline__ void store_once(void* p, uint4 v, Cache cache) {
  if (cache == Cache::kKeep) {
    *static_cast<uint4*>(p) = v;
  } else {
    asm volatile("st.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(p), "r"(v.x), "r"(v.y), "r"(v.z),
                 "r"(v.w), "l"(evict_first()));
  }
}

// Drops a line from L2 without writing it back. Its contents are undefined from then on.
__device__ __forceinline__ void discard_line(void* p) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(p) : "memory");
}

// Of data that no one writes before this thread is done with it, through L1.
__device__ __forceinline__ uint4 load16(const void* p) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(p));
  return v;
}

__device__ __forceinline__ uint2 load8(const void* p) {
  uint2 v;
  asm volatile("ld.global.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "l"(p));
  return v;
}

__device__ __forceinline__ uint32_t load4(const void* p) {
  uint32_t v;
  asm volatile("ld.global.u32 %0, [%1];" : "=r"(v) : "l"(p));
  return v;
}

// Of a window. Each of these is several relaxed system-scope accesses, each atomic by itself and not as a whole.
__device__ __forceinline__ uint4 load_shared_words(const void* p) {
  uint4 v;
  asm volatile("ld.relaxed.sys.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(p)
               : "memory");
  return v;
}

__device__ __forceinline__ void store_shared_words(void* p, uint4 v) {
  asm volatile("st.relaxed.sys.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(p), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// The same, for a large row: L2 holds on to it until its reader discards it.
__device__ __forceinline__ void store_held_words(void* p, uint4 v) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
  asm volatile("st.relaxed.sys.global.L2::cache_hint.v4.u32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(p), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w), "l"(policy)
               : "memory");
}

__device__ __forceinline__ ulonglong2 load_shared_pair(const void* p) {
  ulonglong2 v;
  asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];" : "=l"(v.x), "=l"(v.y) : "l"(p) : "memory");
  return v;
}

__device__ __forceinline__ void store_shared_pair(void* p, ulonglong2 v) {
  asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(p), "l"(v.x), "l"(v.y) : "memory");
}

// To within one in the last place, if both it and `value` are normal.
__device__ __forceinline__ float rough_reciprocal(float value) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(value));
  return reciprocal;
}

// With a relaxed store after it, a system-scope release.
__device__ __forceinline__ void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// The same, among this GPU's own threads.
__device__ __forceinline__ void fence_device() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// A barrier over the whole block at which only some warps wait. Barrier 0 is __syncthreads'.
__device__ __forceinline__ void arrive_at(int barrier) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(blockDim.x) : "memory");
}

__device__ __forceinline__ void wait_at(int barrier) {
  asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(blockDim.x) : "memory");
}

// Lets the next kernel start before this one ends, if it was launched to overlap. Each block must say so, or end.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel that may overlap the one before holds this. It then ends after that one, as later kernels rely on.
struct EndsInOrder {
  __device__ __forceinline__ ~EndsInOrder() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  }
};

__device__ __forceinline__ uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}

}  // namespace afd::gpu
