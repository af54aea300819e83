#include "gemm.h"

namespace fs {

namespace {

constexpr int kTileRows = 6;
constexpr Index kPanel = kTileVectors * kLanes;
constexpr Index kBlockWords = std::max<Index>(128, 4096 / kPanel);  // This much of a panel stays in L1,
constexpr Index kBlockRows = 22 * kTileRows;                        // while this many rows of a pass it from L2.

#ifdef FS_BF16_DOT

constexpr Index kPerWord = 2;

FS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return dot_pairs(sum, a, b); }

// Row `word` of the result holds rows 2 word and 2 word + 1 of b, which is read by rows.
template <class Lanes>
FS_INLINE Vec words_down(const View& b, Index word, Lanes v) {
  const float* row = b.data + 2 * word * b.row_step;
  Bits second = 2 * word + 1 < b.rows ? round_to_bf16(Bits(v.get(row + b.row_step))) : Bits{};
  return Vec((round_to_bf16(Bits(v.get(row))) >> 16) | (second & 0xffff0000u));
}

// The matrix with each pair of neighbours in a row made into one word.
View words_across(View a, Scratch& scratch) {
  const Index words = ceil_div(a.cols, 2);
  if (a.col_step != 1) {
    Matrix out = scratch.matrix(words, a.rows);
    each_vector(out, [&](Index word, auto v) { v.set(out[word], words_down(a.t(), word, v)); });
    return out.t();
  }
  Matrix out = scratch.matrix(a.rows, words);
  for (Index i = 0; i < a.rows; ++i) {
    const float* row = a.data + i * a.row_step;
    auto get = [&](Index at) {
      return at + kLanes <= a.cols ? load(row + at) : at < a.cols ? First(int(a.cols - at)).load(row + at) : Vec{};
    };
    for (Index at = 0; at < words; at += kLanes) store(out[i] + at, pair_neighbours(get(2 * at), get(2 * at + kLanes)));
  }
  return out;
}

using WordMemory = Scratch;

#else

constexpr Index kPerWord = 1;

FS_INLINE Vec multiply_add(Vec sum, Vec a, Vec b) { return sum + a * b; }

template <class Lanes>
FS_INLINE Vec words_down(const View& b, Index word, Lanes v) {
  return v.get(b.data + word * b.row_step);
}

struct WordMemory {};

FS_INLINE View words_across(View a, WordMemory&) { return a; }

#endif

// One panel of b against one block of a.
struct Strip {
  View a;
  const float* b;
  Matrix c;
  Start start;
};

// The inner loop: Rows x Vectors sums held in registers. If Ragged, the last vector has only some lanes in c.
template <int Rows, int Vectors, bool Ragged>
FS_INLINE void tile(const Strip& s, Index row, First last) {
  Vec sums[Rows][Vectors] = {};
  const Index row_step = s.a.row_step, col_step = s.a.col_step;
  const float *a = s.a.data + row * row_step, *b = s.b;
  for (const float* end = b + s.a.cols * Vectors * kLanes; b != end; a += col_step, b += Vectors * kLanes) {
    Vec right[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) right[v] = load(b + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Vec left = splat(a[r * row_step]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(sums[r][v], left, right[v]);
    }
  }
  // The start comes last, so that a long sum over many calls is rounded once a call and not once a term.
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      const bool ragged = Ragged && v == Vectors - 1;
      if (s.start.data) {
        const float* from = s.start.data + (row + r) * s.start.stride + v * kLanes;
        sums[r][v] += ragged ? last.load(from) : load(from);
      }
      float* to = s.c[row + r] + v * kLanes;
      ragged ? last.store(to, sums[r][v]) : store(to, sums[r][v]);
    }
  }
}

template <int Vectors, bool Ragged>
__attribute__((noinline)) void strip(const Strip s) {
  const First last(int(s.c.cols - (Vectors - 1) * kLanes));
  Index row = 0, left = s.c.rows;
  // A tile of one or two rows waits on its own sums, so the last eight rows go as four and four.
  for (; left > 8 || left == kTileRows; row += kTileRows, left -= kTileRows) tile<6, Vectors, Ragged>(s, row, last);
  for (; left >= 4; row += 4, left -= 4) tile<4, Vectors, Ragged>(s, row, last);
  if (left == 3) tile<3, Vectors, Ragged>(s, row, last);
  for (; left % 3; ++row, --left) tile<1, Vectors, Ragged>(s, row, last);
}

template <int Vectors = kTileVectors>
FS_INLINE void any_strip(const Strip& s) {
  if constexpr (Vectors > 1) {
    if (s.c.cols <= (Vectors - 1) * kLanes) return any_strip<Vectors - 1>(s);
  }
  s.c.cols % kLanes ? strip<Vectors, true>(s) : strip<Vectors, false>(s);
}

}  // namespace

Packed::Packed(Scratch& scratch, Index most_rows, Index most_cols)
    : data_(scratch.floats(ceil_div(most_rows, kPerWord) * round_up(most_cols, kLanes))) {}

const Packed& Packed::pack(View b) {
  words_ = ceil_div(b.rows, kPerWord);
  cols_ = b.cols;
  for (Index col = 0; col < cols_; col += kPanel) {
    const View part = b.block(0, b.rows, col, std::min(kPanel, cols_ - col));
    const Index width = round_up(part.cols, kLanes);
    const Matrix panel{data_ + col * words_, words_, part.cols, width};
    if (b.col_step == 1) {
      each_vector(panel, [&](Index word, auto v) { store(panel[word] + v.at, words_down(part, word, v)); });
    } else {
      if (part.cols < width) std::memset(panel.data, 0, words_ * width * sizeof(float));
      WordMemory memory;
      const View words = words_across(part.t(), memory);
      transpose(words.data, words.row_step, words.rows, words.cols, panel.data, width);
    }
  }
  return *this;
}

struct Multiply {
  static void run(View a, const Packed& b, Matrix c, Start start) {
    // Equal blocks, so that none is too small to pay for itself.
    const Index height = round_up(ceil_div(c.rows, std::max<Index>(1, ceil_div(c.rows, kBlockRows))), kTileRows);
    const Index depth = std::max<Index>(1, ceil_div(b.words_, std::max<Index>(1, ceil_div(b.words_, kBlockWords))));
    for (Index row = 0; row < c.rows; row += height) {
      const Matrix rows = c.slice(row, std::min(height, c.rows - row));
      for (Index word = 0; word == 0 || word < b.words_; word += depth) {
        WordMemory memory;
        const Index k = word * kPerWord;
        const View left = words_across(a.block(row, rows.rows, k, std::min(depth * kPerWord, a.cols - k)), memory);
        for (Index col = 0; col < c.cols; col += kPanel) {
          const Matrix out = rows.columns(col, std::min(kPanel, c.cols - col));
          const Start first{start.data ? start.data + row * start.stride + col : nullptr, start.stride};
          const float* panel = b.data_ + col * b.words_ + word * round_up(out.cols, kLanes);
          any_strip({left, panel, out, word ? onto(out) : first});
        }
      }
    }
  }
};

void gemm(View a, const Packed& b, Matrix c, Start start) { Multiply::run(a, b, c, start); }

void gemm(View a, View b, Matrix c, Start start) {
  Scratch scratch;
  gemm(a, Packed(scratch, b.rows, b.cols).pack(b), c, start);
}

}  // namespace fs
