// What threads.cc needs of a backend: a rank with its stream, and memory.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <vector>

#ifdef AFD_TEST_CUDA
#include "cuda/rank.h"

// Ranks go round the GPUs that there are.
struct Driver {
  std::unique_ptr<afd::gpu::Rank> rank;
  cudaStream_t stream = nullptr;
  int device = 0;

  void open(afd::RankOptions options) {
    device = options.device = options.rank % afd::gpu::device_count();
    rank = std::make_unique<afd::gpu::Rank>(options);
    cudaSetDevice(device);
    afd::gpu::check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "create a stream");
  }
  const afd::Shape& shape() const { return rank->endpoint().shape; }
  void finish() const { afd::gpu::check(cudaStreamSynchronize(stream), "run a kernel"); }

  // In stream order, since cudaFree would wait for the other ranks' kernels.
  void* allocate(size_t bytes) const {
    void* data = nullptr;
    cudaSetDevice(device);
    afd::gpu::check(cudaMallocAsync(&data, bytes, stream), "allocate");
    return data;
  }
  void release(void* data) const { cudaFreeAsync(data, stream); }
  void copy(void* to, const void* from, size_t bytes) const {
    finish();  // a pageable copy that queues behind a waiting kernel can block the other threads' calls
    afd::gpu::check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy");
    finish();
  }
};
#else
#include "cpu/rank.h"

struct Driver {
  std::unique_ptr<afd::cpu::Rank> rank;
  afd::cpu::Rank::Stream stream;

  void open(const afd::RankOptions& options) { rank = std::make_unique<afd::cpu::Rank>(options); }
  const afd::Shape& shape() const { return rank->endpoint().shape; }
  void finish() const {}
  void* allocate(size_t bytes) const { return calloc(bytes, 1); }
  void release(void* data) const { free(data); }
  void copy(void* to, const void* from, size_t bytes) const { memcpy(to, from, bytes); }
};
#endif

// Exactly as large as asked, so that sanitizers see any overrun.
template <class T>
struct Buffer {
  const Driver& driver;
  const size_t size;
  T* const data;

  Buffer(const Driver& driver, size_t size)
      : driver(driver), size(size), data(size ? static_cast<T*>(driver.allocate(size * sizeof(T))) : nullptr) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (data) driver.release(data);
  }

  char* bytes() const { return reinterpret_cast<char*>(data); }

  template <class F>
  void fill(F element) {
    std::vector<T> host(size);
    for (size_t i = 0; i < size; ++i) host[i] = element(i);
    if (size) driver.copy(data, host.data(), size * sizeof(T));
  }

  std::vector<T> read() const {
    std::vector<T> host(size);
    if (size) driver.copy(host.data(), data, size * sizeof(T));
    return host;
  }
};
