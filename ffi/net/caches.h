// Over TCP a core copies each parcel, and so holds its lines. A GPU crosses PCIe at half speed if it must get them from
// there. These keep them out of the core's way on x86, and do nothing special elsewhere.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace afd::net {

inline void copy_past_cache(char* to, const char* from, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  for (const size_t lines = reinterpret_cast<uintptr_t>(to) % 16 ? 0 : bytes / 64 * 64; done < lines; done += 64) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + done) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done) + i));
  }
  _mm_sfence();  // a release does not order those stores
#endif
  std::copy(from + done, from + bytes, to + done);
}

// A hint to move lines to the shared cache. Processors that do not know it skip it.
inline void demote([[maybe_unused]] const char* data, [[maybe_unused]] size_t bytes) {
#ifdef __x86_64__
  for (size_t at = 0; at < bytes; at += 64) asm volatile("cldemote (%0)" ::"r"(data + at));
#endif
}

}  // namespace afd::net
