// AMX's instructions, on eight registers of 16 rows of 16 words.
//
// They are assembly because GCC's intrinsics do not say which memory they touch, so stores around them get dropped.
#pragma once

namespace fs::amx {

struct alignas(64) Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t bytes_per_row[16];
  uint8_t rows[16];
};

constexpr Config kWholeTiles{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

#ifndef FS_EMULATED

FS_INLINE void save_config(void* to) { asm volatile("sttilecfg (%0)" ::"r"(to) : "memory"); }
FS_INLINE void load_config(const void* from) { asm volatile("ldtilecfg (%0)" ::"r"(from) : "memory"); }

template <int T>
FS_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" ::"i"(T));
}

template <int T>
FS_INLINE void load(const float* from, Index stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(T) : "memory");
}

template <int T>
FS_INLINE void store(float* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(T) : "memory");
}

template <int C, int A, int B>
FS_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(C), "i"(A), "i"(B));
}

#else

// The same in plain C++, for tests. Like the CPU, it traps on a thread that has loaded no configuration.
struct State {
  Config config;
  Vec tiles[8][16];
};

inline thread_local State state;

inline Vec* rows_of(int tile) {
  if (state.config.palette != 1) __builtin_trap();
  return state.tiles[tile];
}

inline void save_config(void* to) { std::memcpy(to, &state.config, sizeof(Config)); }
inline void load_config(const void* from) { std::memcpy(&state.config, from, sizeof(Config)); }

template <int T>
void zero() {
  std::fill_n(rows_of(T), 16, Vec{});
}

template <int T>
void load(const float* from, Index stride) {
  Vec* rows = rows_of(T);
  for (int i = 0; i < 16; ++i) rows[i] = fs::load(from + i * stride);
}

template <int T>
void store(float* to, Index stride) {
  const Vec* rows = rows_of(T);
  for (int i = 0; i < 16; ++i) fs::store(to + i * stride, rows[i]);
}

template <int C, int A, int B>
void multiply_add() {
  Vec *c = rows_of(C), *a = rows_of(A), *b = rows_of(B);
  for (int i = 0; i < 16; ++i)
    for (int word = 0; word < 16; ++word) c[i] = dot_pairs(c[i], splat(a[i][word]), b[word]);
}

#endif

}  // namespace fs::amx
