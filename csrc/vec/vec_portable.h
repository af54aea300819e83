// Any CPU: the compiler maps these to SSE2 or NEON.
#pragma once

namespace fs {

constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

FS_INLINE Vec splat(float x) {
  Vec v;
  for (int i = 0; i < kLanes; ++i) v[i] = x;
  return v;
}

// Gives b if either is NaN.
FS_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

FS_INLINE float sum_of(Vec v) {
  float total = 0;
  for (int i = 0; i < kLanes; ++i) total += v[i];
  return total;
}

FS_INLINE float max_of(Vec v) {
  float most = v[0];
  for (int i = 1; i < kLanes; ++i) most = most > v[i] ? most : v[i];
  return most;
}

// The first lanes of a vector. Memory past them is never touched.
struct First {
  int count;
  explicit First(int count) : count(count) {}
  Vec load(const float* from) const {
    Vec v{};
    std::memcpy(&v, from, count * sizeof(float));
    return v;
  }
  void store(float* to, Vec v) const { std::memcpy(to, &v, count * sizeof(float)); }
  Vec select(Vec inside, Vec outside) const {
    std::memcpy(&outside, &inside, count * sizeof(float));
    return outside;
  }
};

FS_INLINE void transpose8x8(const float* from, Index from_stride, float* to, Index to_stride) {
  for (int i = 0; i < 8; ++i)
    for (int j = 0; j < 8; ++j) to[j * to_stride + i] = from[i * from_stride + j];
}

#ifdef FS_BF16_DOT
// What AVX-512's two bfloat16 instructions compute, so that the kernels built on them can be tested anywhere.
template <class T>
FS_INLINE T round_to_bf16(T x);

FS_INLINE Vec dot_pairs(Vec sum, Vec a, Vec b) {
  sum += Vec(Bits(a) & 0xffff0000u) * Vec(Bits(b) & 0xffff0000u);
  return sum + Vec(Bits(a) << 16) * Vec(Bits(b) << 16);
}

inline Vec pair_neighbours(Vec first, Vec second) {
  Bits halves[2] = {round_to_bf16(Bits(first)), round_to_bf16(Bits(second))}, pairs;
  for (int i = 0; i < kLanes; ++i) {
    const Bits& half = halves[2 * i / kLanes];
    pairs[i] = (half[2 * i % kLanes] >> 16) | (half[2 * i % kLanes + 1] & 0xffff0000u);
  }
  return Vec(pairs);
}
#endif

}  // namespace fs
