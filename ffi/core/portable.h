// What lets the rest of core/ compile for both the host and the GPU.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#include <cuda/atomic>
#define AFD_INLINE __host__ __device__ __forceinline__
#define AFD_COLD __host__ __device__ __noinline__ inline  // kept out of the way of the instructions that matter
#else
#define AFD_INLINE inline __attribute__((always_inline))
#define AFD_COLD inline
#endif

#ifdef __CUDA_ARCH__
#define AFD_UNROLLED _Pragma("unroll")
#else
#define AFD_UNROLLED
#endif

namespace afd {

template <class T>
AFD_INLINE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
AFD_INLINE constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// Every access that another rank, or the host, may race with goes through these. On the GPU they have
// system scope, because the other side is another device.
#ifdef __CUDA_ARCH__
template <class T>
AFD_INLINE auto system_atomic(const T* p) {
  return cuda::atomic_ref<T, cuda::thread_scope_system>(*const_cast<T*>(p));
}
#define AFD_LOAD(p, cuda_order, host_order) system_atomic(p).load(cuda::cuda_order)
#define AFD_STORE(p, v, cuda_order, host_order) system_atomic(p).store(v, cuda::cuda_order)
#else
#define AFD_LOAD(p, cuda_order, host_order) __atomic_load_n(p, host_order)
#define AFD_STORE(p, v, cuda_order, host_order) __atomic_store_n(p, v, host_order)
#endif

template <class T>
AFD_INLINE T load_relaxed(const T* p) {
  return AFD_LOAD(p, memory_order_relaxed, __ATOMIC_RELAXED);
}

template <class T>
AFD_INLINE T load_acquire(const T* p) {
  return AFD_LOAD(p, memory_order_acquire, __ATOMIC_ACQUIRE);
}

template <class T, class V>
AFD_INLINE void store_relaxed(T* p, V value) {
  AFD_STORE(p, static_cast<T>(value), memory_order_relaxed, __ATOMIC_RELAXED);
}

template <class T, class V>
AFD_INLINE void store_release(T* p, V value) {
  AFD_STORE(p, static_cast<T>(value), memory_order_release, __ATOMIC_RELEASE);
}

// Elects one thread of this rank: true for the first that brings `value`.
AFD_INLINE bool claim(uint32_t* p, uint32_t value) {
#ifdef __CUDA_ARCH__
  return atomicExch(p, value) != value;
#else
  return __atomic_exchange_n(p, value, __ATOMIC_RELAXED) != value;
#endif
}

// Adds to one of this rank's statistics.
AFD_INLINE void tally(uint64_t* p, uint64_t amount) {
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(p), amount);
#else
  store_relaxed(p, load_relaxed(p) + amount);  // a CPU rank has one thread
#endif
}

}  // namespace afd
