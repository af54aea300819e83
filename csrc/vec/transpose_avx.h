// Shared by AVX2 and AVX-512.
#pragma once

#include <immintrin.h>

namespace fs {

FS_INLINE void transpose8x8(const float* from, Index from_stride, float* to, Index to_stride) {
  for (int half = 0; half < 8; half += 4) {
    // Loading rows i and i + 4 into one register spares the slow shuffles across 128-bit lanes.
    __m256 r[4];
    for (int i = 0; i < 4; ++i) {
      __m256 upper = _mm256_castps128_ps256(_mm_loadu_ps(from + i * from_stride + half));
      r[i] = _mm256_insertf128_ps(upper, _mm_loadu_ps(from + (i + 4) * from_stride + half), 1);
    }
    __m256 a = _mm256_unpacklo_ps(r[0], r[1]), b = _mm256_unpacklo_ps(r[2], r[3]);
    __m256 c = _mm256_unpackhi_ps(r[0], r[1]), d = _mm256_unpackhi_ps(r[2], r[3]);
    _mm256_storeu_ps(to + (half + 0) * to_stride, _mm256_shuffle_ps(a, b, 0x44));
    _mm256_storeu_ps(to + (half + 1) * to_stride, _mm256_shuffle_ps(a, b, 0xee));
    _mm256_storeu_ps(to + (half + 2) * to_stride, _mm256_shuffle_ps(c, d, 0x44));
    _mm256_storeu_ps(to + (half + 3) * to_stride, _mm256_shuffle_ps(c, d, 0xee));
  }
}

}  // namespace fs
