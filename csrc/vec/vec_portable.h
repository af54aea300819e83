// Any CPU, in plain C++. This is what each operation means.
#pragma once

#include "first_by_copy.h"

namespace fs {

constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // The width of the matrix multiply's tile of registers.

FS_INLINE Vec splat(float x) {
  Vec v;
  for (int i = 0; i < kLanes; ++i) v[i] = x;
  return v;
}

// A NaN in b is passed on.
FS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

// With FS_BF16 it may err by 1e-4.
FS_INLINE Vec reciprocal(Vec v) { return 1.f / v; }

inline float sum_of(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

inline Vec load(const Bf16* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return Vec(__builtin_convertvector(halves, Bits) << 16);
}

inline void store(Bf16* to, Vec v) {
  const Halves halves = __builtin_convertvector(round_to_bf16(v) >> 16, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

inline void transpose8x8(const float* from, Index from_stride, float* to, Index to_stride) {
  for (int i = 0; i < 8; ++i)
    for (int j = 0; j < 8; ++j) to[j * to_stride + i] = from[i * from_stride + j];
}

#ifdef FS_BF16
// A word is two bfloat16 values in the 32 bits of a float, the first in its lower half.

// Word i holds lane i of each.
inline Vec pair_lanes(Vec first, Vec second) {
  return Vec((round_to_bf16(first) >> 16) | (round_to_bf16(second) & 0xffff0000u));
}

// The words hold all of first and then all of second.
inline Vec pair_neighbours(Vec first, Vec second) {
  Bf16 halves[2 * kLanes];
  store(halves, first);
  store(halves + kLanes, second);
  Vec words;
  std::memcpy(&words, halves, sizeof words);
  return words;
}

// sum + the dot product of each word of a with that of b.
FS_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
  sum += Vec(Bits(a) & 0xffff0000u) * Vec(Bits(b) & 0xffff0000u);
  return sum + Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
}
#endif

}  // namespace fs
