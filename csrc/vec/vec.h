// The vector type that every kernel is written over. One header per instruction set supplies the few operations that
// the compiler's own vector arithmetic lacks.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#define FS_INLINE inline __attribute__((always_inline))

// Tests set FS_LANES to run wider tiles than their CPU has.
#if defined(FS_LANES)
#define FS_VEC_HEADER "vec_portable.h"
#elif defined(__AVX512F__)
#define FS_LANES 16
#define FS_VEC_HEADER "vec_avx512.h"
#elif defined(__AVX2__)
#define FS_LANES 8
#define FS_VEC_HEADER "vec_avx2.h"
#else
#define FS_LANES 4
#define FS_VEC_HEADER "vec_portable.h"
#endif

namespace fs {

using Index = int64_t;
constexpr int kLanes = FS_LANES;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

// Unlike memcpy, a store through this type can change only floats, so loops keep their pointers in registers.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

FS_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
FS_INLINE void store(float* to, Vec v) { *reinterpret_cast<Unaligned*>(to) = v; }

}  // namespace fs

#include FS_VEC_HEADER

namespace fs {

// One vector's worth of a row. Code written over these two serves the body of a row and its ragged end alike.
struct Whole {
  Index at;
  FS_INLINE Vec get(const float* row) const { return load(row + at); }
  FS_INLINE void set(float* row, Vec v) const { store(row + at, v); }
  FS_INLINE Vec pad(Vec v, float) const { return v; }
};

struct Part {
  Index at;
  First lanes;
  FS_INLINE Vec get(const float* row) const { return lanes.load(row + at); }  // Zero past the end.
  FS_INLINE void set(float* row, Vec v) const { lanes.store(row + at, v); }
  FS_INLINE Vec pad(Vec v, float fill) const { return lanes.select(v, splat(fill)); }
};

template <class Body>
FS_INLINE void each_vector(Index n, Body body) {
  Index at = 0;
  for (; at + kLanes <= n; at += kLanes) body(Whole{at});
  if (at < n) body(Part{at, First(int(n - at))});
}

// 2^x for x <= 127, with a relative error near 2e-7. It is exactly 0 from -127 down, and a NaN stays one.
FS_INLINE Vec exp2(Vec x) {
  constexpr float kRound = 12582912.f + 127.f;  // Adding it leaves round(x) + 127 in the lowest bits.
  x = max(splat(-127.f), x);
  Vec rounded = x + kRound;
  Vec f = x - (rounded - kRound);
  Vec p = 0.00132647272f * f + 0.00967151281f;
  p = p * f + 0.0555073374f;
  p = p * f + 0.240222421f;
  p = p * f + 0.693146978f;
  return (p * f + 1.f) * Vec(Bits(rounded) << 23);
}

constexpr float kLog2E = 1.44269504089f;

FS_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp2(max(splat(-87.f), x) * -kLog2E)); }

// The bits of x with its nearest bfloat16 in the upper half. T is one uint32_t or a vector of them.
template <class T>
FS_INLINE T round_to_bf16(T x) {
  return (x & 0x7fffffffu) > 0x7f800000u ? x | 0x400000u : x + 0x7fffu + ((x >> 16) & 1u);
}

}  // namespace fs
