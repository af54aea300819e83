// AVX2 with FMA. vec_portable.h says what each operation means.
#pragma once

#include "transpose_avx.h"

namespace fs {

constexpr int kTileVectors = 2;  // 6 x 2 sums take 12 of the 16 registers.

FS_INLINE Vec splat(float x) { return _mm256_set1_ps(x); }
FS_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
FS_INLINE Vec reciprocal(Vec v) { return 1.f / v; }

FS_INLINE float sum_of(Vec v) {
  __m128 x = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
  x = _mm_add_ps(x, _mm_movehl_ps(x, x));
  return _mm_cvtss_f32(_mm_add_ss(x, _mm_movehdup_ps(x)));
}

FS_INLINE Vec load(const Bf16* from) {
  return Vec(Bits(_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)))) << 16);
}

FS_INLINE void store(Bf16* to, Vec v) {
  const __m256i wide = __m256i(round_to_bf16(v) >> 16);
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), halves);
}

struct First {
  __m256i mask;
  explicit First(int count)
      : mask(_mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7))) {}
  FS_INLINE Vec load(const float* from) const { return _mm256_maskload_ps(from, mask); }
  FS_INLINE void store(float* to, Vec v) const { _mm256_maskstore_ps(to, mask, v); }
  FS_INLINE Vec select(Vec inside, Vec outside) const {
    return _mm256_blendv_ps(outside, inside, _mm256_castsi256_ps(mask));
  }
};

}  // namespace fs
