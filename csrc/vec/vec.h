// The vector type that every kernel is written over. One header per instruction set supplies the few operations that
// the compiler's own vector arithmetic lacks.
//
// A build with FS_BF16 multiplies matrices in bfloat16, and serves only calls that compute in it.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#define FS_INLINE inline __attribute__((always_inline))
#define FS_NOINLINE __attribute__((noinline))

// Tests set FS_EMULATED to run AVX-512's tiles on a CPU without it.
#if defined(FS_EMULATED)
#define FS_LANES 16
#define FS_VEC_HEADER "vec_portable.h"
#elif defined(__AVX512F__)
#define FS_LANES 16
#define FS_VEC_HEADER "vec_avx512.h"
#elif defined(__AVX2__)
#define FS_LANES 8
#define FS_VEC_HEADER "vec_avx2.h"
#elif defined(__aarch64__)
#define FS_LANES 4
#define FS_VEC_HEADER "vec_neon.h"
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

enum class Bf16 : uint16_t {};

// Unlike memcpy, a store through this type can change only floats, so loops keep their pointers in registers.
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

FS_INLINE Vec load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
FS_INLINE void store(float* to, Vec v) { *reinterpret_cast<Unaligned*>(to) = v; }

// The bits of v with its nearest bfloat16 in the upper half.
FS_INLINE Bits round_to_bf16(Vec v) {
  const Bits x = Bits(v);
  return v != v ? x | 0x400000u : x + 0x7fffu + ((x >> 16) & 1u);
}

}  // namespace fs

#include FS_VEC_HEADER

namespace fs {

// One vector's worth of a row. Code written over these two serves the body of a row and its ragged end alike, in
// float32 and in bfloat16.
struct Whole {
  Index at;
  template <class T>
  FS_INLINE Vec get(const T* row) const {
    return load(row + at);
  }
  template <class T>
  FS_INLINE void set(T* row, Vec v) const {
    store(row + at, v);
  }
  FS_INLINE Vec pad(Vec v, float) const { return v; }
};

struct Part {
  Index at;
  int count;
  First lanes{count};

  FS_INLINE Vec get(const float* row) const { return lanes.load(row + at); }  // Zero past the end.
  FS_INLINE void set(float* row, Vec v) const { lanes.store(row + at, v); }
  FS_INLINE Vec pad(Vec v, float fill) const { return lanes.select(v, splat(fill)); }

  FS_NOINLINE Vec get(const Bf16* row) const {
    Bf16 whole[kLanes] = {};
    std::memcpy(whole, row + at, count * sizeof(Bf16));
    return load(whole);
  }
  FS_NOINLINE void set(Bf16* row, Vec v) const {
    Bf16 whole[kLanes];
    store(whole, v);
    std::memcpy(row + at, whole, count * sizeof(Bf16));
  }
};

template <class Body>
FS_INLINE void each_vector(Index n, Body body) {
  Index at = 0;
  for (; at + kLanes <= n; at += kLanes) body(Whole{at});
  if (at < n) body(Part{at, int(n - at)});
}

#ifdef FS_BF16
constexpr float kExpError = 1.1e-4f;  // A twentieth of the rounding to bfloat16 that follows.
FS_INLINE Vec exp2_near_zero(Vec f) { return ((0.0550091019f * f + 0.24221098f) * f + 0.693282888f) * f + 1.f; }
#else
constexpr float kExpError = 3e-7f;
FS_INLINE Vec exp2_near_zero(Vec f) {
  const Vec p = (0.00132647272f * f + 0.00967151281f) * f + 0.0555073374f;
  return ((p * f + 0.240222421f) * f + 0.693146978f) * f + 1.f;
}
#endif

// 2^x for x <= 127, within a relative kExpError. It is 0 or denormal from -127 down, and a NaN stays one.
FS_INLINE Vec exp2(Vec x) {
#if defined(__AVX512F__) && !defined(FS_EMULATED)
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return _mm512_scalef_ps(exp2_near_zero(fraction), x - fraction);
#else
  constexpr float kRound = 12582912.f + 127.f;  // Adding it leaves round(x) + 127 in the lowest bits.
  x = max(splat(-127.f), x);
  const Vec rounded = x + kRound;
  return exp2_near_zero(x - (rounded - kRound)) * Vec(Bits(rounded) << 23);
#endif
}

constexpr float kLog2E = 1.44269504089f;

FS_INLINE Vec sigmoid(Vec x) { return reciprocal(1.f + exp2(max(splat(-87.f), x) * -kLog2E)); }

}  // namespace fs
