// 64-bit Arm, and its bfloat16 instructions. vec_portable.h says what each operation means.
#pragma once

#include <arm_neon.h>

#include "first_by_copy.h"

namespace fs {

constexpr int kTileVectors = 4;  // 6 x 4 sums take 24 of the 32 registers.

FS_INLINE Vec splat(float x) { return vdupq_n_f32(x); }
FS_INLINE Vec max(Vec a, Vec b) { return vmaxq_f32(a, b); }
FS_INLINE Vec reciprocal(Vec v) { return 1.f / v; }
FS_INLINE float sum_of(Vec v) { return vaddvq_f32(v); }

// The lower, or the upper, halves of a and b.
FS_INLINE Vec lower_halves(Vec a, Vec b) { return Vec(vzip1q_f64(float64x2_t(a), float64x2_t(b))); }
FS_INLINE Vec upper_halves(Vec a, Vec b) { return Vec(vzip2q_f64(float64x2_t(a), float64x2_t(b))); }

FS_INLINE Vec load(const Bf16* from) {
  uint16x4_t halves;
  std::memcpy(&halves, from, sizeof halves);
  return Vec(vshll_n_u16(halves, 16));
}

FS_INLINE void store(Bf16* to, Vec v) {
#ifdef FS_BF16
  const uint16x4_t halves = vreinterpret_u16_bf16(vcvt_bf16_f32(v));
#else
  const uint16x4_t halves = vshrn_n_u32(round_to_bf16(v), 16);
#endif
  std::memcpy(to, &halves, sizeof halves);
}

FS_INLINE void transpose8x8(const float* from, Index from_stride, float* to, Index to_stride) {
  for (int i = 0; i < 8; i += 4) {
    for (int j = 0; j < 8; j += 4) {
      Vec r[4];
      for (int k = 0; k < 4; ++k) r[k] = load(from + (i + k) * from_stride + j);
      const Vec a = vzip1q_f32(r[0], r[1]), b = vzip1q_f32(r[2], r[3]);
      const Vec c = vzip2q_f32(r[0], r[1]), d = vzip2q_f32(r[2], r[3]);
      store(to + (j + 0) * to_stride + i, lower_halves(a, b));
      store(to + (j + 1) * to_stride + i, upper_halves(a, b));
      store(to + (j + 2) * to_stride + i, lower_halves(c, d));
      store(to + (j + 3) * to_stride + i, upper_halves(c, d));
    }
  }
}

#ifdef FS_BF16
FS_INLINE Vec pair_neighbours(Vec first, Vec second) {
  return vreinterpretq_f32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}

FS_INLINE Vec pair_lanes(Vec first, Vec second) {
  return pair_neighbours(vzip1q_f32(first, second), vzip2q_f32(first, second));
}
#endif

}  // namespace fs
