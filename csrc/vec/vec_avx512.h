// AVX-512, and its bfloat16 instructions. vec_portable.h says what each operation means.
#pragma once

#include "transpose_avx.h"

namespace fs {

constexpr int kTileVectors = 4;  // 6 x 4 sums take 24 of the 32 registers.

FS_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
FS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FS_INLINE float sum_of(Vec v) { return _mm512_reduce_add_ps(v); }

FS_INLINE Vec load(const Bf16* from) {
  return Vec(Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)))) << 16);
}

struct First {
  __mmask16 mask;
  explicit First(int count) : mask(__mmask16((1u << count) - 1)) {}
  FS_INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
  FS_INLINE void store(float* to, Vec v) const { _mm512_mask_storeu_ps(to, mask, v); }
  FS_INLINE Vec select(Vec inside, Vec outside) const { return _mm512_mask_blend_ps(mask, outside, inside); }
};

#ifdef FS_BF16

FS_INLINE Vec reciprocal(Vec v) { return _mm512_rcp14_ps(v); }

FS_INLINE void store(Bf16* to, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), (__m256i)_mm512_cvtneps_pbh(v));
}

FS_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// The instruction puts its second operand in the lower half.
FS_INLINE Vec pair_neighbours(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }

FS_INLINE Vec pair_lanes(Vec first, Vec second) {
  const Bits lane = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Vec(_mm512_permutexvar_epi16(__m512i(lane | (lane + 16) << 16), __m512i(pair_neighbours(first, second))));
}

#else

FS_INLINE Vec reciprocal(Vec v) { return 1.f / v; }

FS_INLINE void store(Bf16* to, Vec v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(__m512i(round_to_bf16(v) >> 16)));
}

#endif

}  // namespace fs
