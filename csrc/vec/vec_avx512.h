// AVX-512, and its bfloat16 instructions. vec_portable.h says what each operation means.
#pragma once

#include "transpose_avx.h"

namespace fs {

constexpr int kTileVectors = 4;  // 6 x 4 sums take 24 of the 32 registers.

FS_INLINE Vec splat(float x) { return _mm512_set1_ps(x); }
FS_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
FS_INLINE float sum_of(Vec v) { return _mm512_reduce_add_ps(v); }
FS_INLINE float max_of(Vec v) { return _mm512_reduce_max_ps(v); }

struct First {
  __mmask16 mask;
  explicit First(int count) : mask(__mmask16((1u << count) - 1)) {}
  FS_INLINE Vec load(const float* from) const { return _mm512_maskz_loadu_ps(mask, from); }
  FS_INLINE void store(float* to, Vec v) const { _mm512_mask_storeu_ps(to, mask, v); }
  FS_INLINE Vec select(Vec inside, Vec outside) const { return _mm512_mask_blend_ps(mask, outside, inside); }
};

#ifdef FS_BF16_DOT
FS_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// The instruction puts its second operand in the lower half.
FS_INLINE Vec pair_neighbours(Vec first, Vec second) { return (Vec)_mm512_cvtne2ps_pbh(second, first); }
#endif

}  // namespace fs
