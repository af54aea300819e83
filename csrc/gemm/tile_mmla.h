// Arm's BFMMLA, which adds (2 rows x 2 words) times (2 words x 2 columns) to a 2 x 2 square of sums. See tile.h.
#pragma once

namespace fs {

constexpr Index kTileRows = 6, kPanel = 16, kWordStep = 4, kRowStep = 2;
constexpr bool kReadsColumns = false;

// Of each four words of two rows, the upper row gets the first two of both, and the lower row the last two.
inline void arrange_left(Matrix words) {
  for (Index row = 0; row < words.rows; row += 2) {
    for (Index at = 0; at < words.cols; at += 4) {
      const Vec upper = load(words[row] + at), lower = row + 1 < words.rows ? load(words[row + 1] + at) : Vec{};
      store(words[row] + at, lower_halves(upper, lower));
      store(words[row + 1] + at, upper_halves(upper, lower));
    }
  }
}

// Of each four columns of two rows, the upper row gets the first two columns, and the lower row the last two.
inline void arrange_right(Matrix panel) {
  for (Index word = 0; word < panel.rows; word += 2) {
    for (Index at = 0; at < panel.cols; at += 4) {
      const Vec upper = load(panel[word] + at), lower = load(panel[word + 1] + at);
      store(panel[word] + at, vzip1q_f32(upper, lower));
      store(panel[word + 1] + at, vzip2q_f32(upper, lower));
    }
  }
}

inline void enter(char*) {}
inline void leave(const char*) {}

template <int Pairs, int Vectors>
FS_INLINE void tile(const Strip& s, Index row) {
  Vec squares[Pairs][2 * Vectors] = {};
  for (Index word = 0; word < s.a.cols; word += 4) {
#pragma GCC unroll 1
    for (Index half = 0; half < 2; ++half) {
      bfloat16x8_t left[Pairs];
#pragma GCC unroll 4
      for (int p = 0; p < Pairs; ++p) left[p] = vreinterpretq_bf16_f32(load(s.a[row + 2 * p + half] + word));
#pragma GCC unroll 8
      for (int c = 0; c < 2 * Vectors; ++c) {
        const bfloat16x8_t right = vreinterpretq_bf16_f32(load(s.b[word + 2 * half + c % 2] + c / 2 * kLanes));
#pragma GCC unroll 4
        for (int p = 0; p < Pairs; ++p) squares[p][c] = vbfmmlaq_f32(squares[p][c], left[p], right);
      }
    }
  }
  Vec sums[2 * Pairs][Vectors];
#pragma GCC unroll 4
  for (int p = 0; p < Pairs; ++p) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      sums[2 * p][v] = lower_halves(squares[p][2 * v], squares[p][2 * v + 1]);
      sums[2 * p + 1][v] = upper_halves(squares[p][2 * v], squares[p][2 * v + 1]);
    }
  }
  finish_tile(s, row, sums);
}

template <int Vectors = 4>
FS_NOINLINE void multiply_strip(const Strip s) {
  if constexpr (Vectors > 1) {
    if (s.c.cols <= (Vectors - 1) * kLanes) return multiply_strip<Vectors - 1>(s);
  }
  Index row = 0;
  for (; row + 4 < s.c.rows; row += 6) tile<3, Vectors>(s, row);
  if (row + 2 < s.c.rows) return tile<2, Vectors>(s, row);
  if (row < s.c.rows) tile<1, Vectors>(s, row);
}

}  // namespace fs
