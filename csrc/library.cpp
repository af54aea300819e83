// What a build offers beside its kernels.
#include <cmath>

#include "core/entry.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

// How many of AVX2, AVX-512 and AVX-512 bfloat16 this CPU and its system can run. Ask the portable build.
FS_EXPORT int foldspeed_cpu_level() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1) ? 3 : 2;
#else
  return 0;
#endif
}

FS_EXPORT void foldspeed_prefer_huge_pages(void* data, int64_t bytes) { fs::prefer_huge_pages(data, bytes); }

// Holds every operation that differs between instruction sets to scalar arithmetic. It takes microseconds, and keeps a
// faulty build or compiler from giving plausible numbers.
FS_EXPORT int foldspeed_self_test() {
  using namespace fs;
  constexpr Index n = 4 * kLanes + 11;
  Scratch scratch;
  const Matrix a = scratch.matrix(n, n), b = scratch.matrix(n, n), c = scratch.matrix(n, n);
  for (Index i = 0; i < n * a.stride; ++i) a.data[i] = float(i * 7 % 13 - 6), b.data[i] = float(i * 5 % 11 - 5);
  bool right = true;
  for (const View left : {View(a), a.t()}) {
    for (const View other : {View(b), b.t()}) {
      gemm(left, other, c, {a.data, 0});
      for (Index i = 0; i < n; ++i) {
        for (Index j = 0; j < n; ++j) {
          float expected = a[0][j];  // Small integers, so exact in bfloat16 too.
          for (Index k = 0; k < n; ++k) expected += *left.block(i, 1, k, 1).data * *other.block(k, 1, j, 1).data;
          right &= c[i][j] == expected;
        }
      }
    }
  }
  Vec total{}, most = splat(-kInfinity);
  each_vector(n, [&](auto v) {
    total += v.pad(exp2(v.get(a[0]) * 0.3f), 0);
    most = max(most, v.pad(v.get(a[0]) - 10.f, -kInfinity));
  });
  float expected = 0;
  for (Index i = 0; i < n; ++i) expected += std::exp2(a[0][i] * 0.3f);
  return right && std::abs(sum_of(total) / expected - 1) < 1e-5f && max_of(most) == -4.f;
}
