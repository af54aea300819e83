// Which builds this CPU can run, and whether one computes rightly on it.
#include <cmath>

#include "core/entry.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

// How many of the builds after the first, in the order of foldspeed/ops/native/library.py, this CPU and its system can
// run. It looks no further than `most`. Ask the first build.
FS_EXPORT int foldspeed_cpu_level([[maybe_unused]] int most) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (most < 1 || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (most < 2 || !__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  unsigned a, b, c, d;
  if (most < 3 || !__get_cpuid_count(7, 1, &a, &b, &c, &d) || !(a >> 5 & 1)) return 2;
#if defined(__linux__)
  // Linux lets a process use AMX only once it has asked.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  if (most > 3 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (d >> 22 & 1) && (d >> 24 & 1) &&
      syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0)
    return 4;
#endif
  return 3;
#elif defined(__aarch64__) && defined(__linux__)
  constexpr unsigned long kBf16 = 1 << 14;
  return most > 0 && getauxval(AT_HWCAP2) & kBf16 ? 1 : 0;
#else
  return 0;
#endif
}

// Holds every operation that differs between instruction sets to scalar arithmetic. It takes microseconds, and keeps a
// faulty build or compiler from giving plausible numbers.
FS_EXPORT int foldspeed_self_test() {
  using namespace fs;
  constexpr Index n = 4 * kLanes + 11;
  const Multiplier multiplier;
  Scratch scratch;
  const Matrix a = scratch.matrix(n, n), b = scratch.matrix(n, n), c = scratch.matrix(n, n);
  for (Index i = 0; i < n * a.stride; ++i) a.data[i] = float(i * 7 % 13 - 6), b.data[i] = float(i * 5 % 11 - 5);
  bool right = true;
  for (const View left : {View(a), a.t()}) {
    for (const View other : {View(b), b.t()}) {
      gemm(Left(left, scratch), other, c, {a.data, 0});
      for (Index i = 0; i < n; ++i) {
        for (Index j = 0; j < n; ++j) {
          float expected = a[0][j];  // Small integers, so exact in bfloat16 too.
          for (Index k = 0; k < n; ++k) expected += left[i][k * left.col_step] * other[k][j * other.col_step];
          right &= c[i][j] == expected;
        }
      }
    }
  }
  Bf16 halves[n];
  copy(a[0], n, halves);
  Vec total{};
  each_vector(n, [&](auto v) { total += v.pad(sigmoid(max(v.get(halves), splat(-4.f)) * 0.3f), 0); });
  float expected = 0;
  for (Index i = 0; i < n; ++i) expected += 1 / (1 + std::exp(std::max(a[0][i], -4.f) * -0.3f));
  return right && std::abs(sum_of(total) / expected - 1) < 1e-5f + 2 * kExpError;
}
