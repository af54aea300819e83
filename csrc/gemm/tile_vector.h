// Sums in vector registers: one word of a, in every lane, times a row of b. See tile.h.
#pragma once

namespace fs {

constexpr Index kTileRows = 6, kPanel = kTileVectors * kLanes, kWordStep = 1, kRowStep = 1;
constexpr bool kReadsColumns = true;

inline void arrange_left(Matrix) {}
inline void arrange_right(Matrix) {}
inline void enter(char*) {}
inline void leave(const char*) {}

#ifdef FS_BF16
FS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return dot_pairs(sum, a, b); }
#elif defined(__AVX2__) && !defined(FS_EMULATED)
// Given the choice of three forms of the instruction, GCC moves sums from one register to the next until some spill.
FS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
FS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }
#endif

// Hides a value from the optimiser. Unrolling the loop, GCC would otherwise give each address a register of its own.
template <class T>
FS_INLINE T pinned(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <int Rows, int Vectors, bool ByRows>
FS_INLINE void tile(const Strip& s, Index row, const char*& ahead, Index ahead_step) {
  // x86 addresses three rows from one pointer.
  constexpr int kPointers = ByRows ? (Rows + 2) / 3 : 1;
  const float *a[kPointers], *b = s.b.data;
  for (int i = 0; i < kPointers; ++i) a[i] = s.a[row + 3 * i];
  Index a_bytes = (ByRows ? s.a.row_step : s.a.col_step) * sizeof(float);
  const Index b_step = s.b.row_step;
  const auto after = [](const float* p, Index bytes) {
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(p) + bytes);
  };

  Vec sums[Rows][Vectors] = {};
  const auto step = [&](int word) __attribute__((always_inline)) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      if (ByRows) a_bytes = pinned(a_bytes);
      const Vec left = splat(ByRows ? after(a[r / 3 % kPointers], r % 3 * a_bytes)[word] : a[0][r]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(sums[r][v], left, right[v]);
    }
    if (!ByRows) a[0] = pinned(after(a[0], a_bytes));
    b = pinned(b + b_step);
  };
  const auto advance = [&](int words) __attribute__((always_inline)) {
    for (int i = 0; ByRows && i < kPointers; ++i) a[i] = pinned(a[i] + words);
  };
  const auto turn = [&]() __attribute__((always_inline)) {
    __builtin_prefetch(ahead, 0, 2);
    step(0), step(1), step(2), step(3), advance(4);
    ahead += ahead_step;
  };
  // The first turns each ask for a row that the tile ends with. Asked for all at once, many lines do not come.
  const Index turns = s.a.cols / 4, first_turns = std::min<Index>(Rows, turns);
  const Start ending = (s.start.stride ? s.start : onto(s.c)).at(row, 0);
  const float* wanted = ending.data;
#pragma GCC unroll 1
  for (Index left = first_turns; left; --left, wanted += ending.stride) {
    for (int col = 0; col < Vectors * kLanes; col += 16) __builtin_prefetch(wanted + col);
    turn();
  }
  for (Index left = turns - first_turns; left; --left) turn();
#pragma GCC unroll 1
  for (Index left = s.a.cols % 4; left; --left) step(0), advance(1);
  finish_tile(s, row, sums);
}

template <int Vectors, bool ByRows>
FS_NOINLINE void tiles(const Strip s) {
  const char* ahead = reinterpret_cast<const char*>(s.next ? s.next : s.b.data);
  const Index step = s.next ? std::min<Index>(64, 16 * kPanel * kTileRows / std::max<Index>(1, s.c.rows)) : 0;
  Index row = 0, left = s.c.rows;
  // A tile with fewer than eight sums waits on its own results.
  if constexpr (Vectors == 1)
    for (; left >= 8; row += 8, left -= 8) tile<8, 1, ByRows>(s, row, ahead, step);
  for (; left > 8 || left == 6 || left == 7; row += 6, left -= 6) tile<6, Vectors, ByRows>(s, row, ahead, step);
  for (; left >= 4; row += 4, left -= 4) tile<4, Vectors, ByRows>(s, row, ahead, step);
  for (; left; ++row, --left) tile<1, Vectors, ByRows>(s, row, ahead, step);
}

template <int Vectors = kTileVectors>
FS_INLINE void multiply_strip(const Strip& s) {
  if constexpr (Vectors > 1) {
    if (s.c.cols <= (Vectors - 1) * kLanes) return multiply_strip<Vectors - 1>(s);
  }
  s.a.by_rows() ? tiles<Vectors, true>(s) : tiles<Vectors, false>(s);
}

}  // namespace fs
