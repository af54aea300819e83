// A matrix that goes from the registers where it is computed straight into the layout that products read, with no pass
// of its own for packing.
#pragma once

#include "tile.h"

namespace fs {

// Whether operands are read from the float32 matrix itself. If not, `Computed` leaves that as it is.
constexpr bool kComputedInPlace = kPerWord == 1;

// It becomes a right operand, and with `AlsoLeft` a left one too. Its width is a number of whole vectors.
template <bool AlsoLeft>
class Computed {
 public:
  // `floats` gives the shape, and is where the values go if kComputedInPlace.
  Computed(Matrix floats, Scratch& scratch) : floats_(floats) {
    if (kComputedInPlace) return;
    right_ = Right(scratch, floats.rows, floats.cols);
    right_.words_ = words_in(floats.rows);
    // A lone vector fills half a vector of words, but a whole one is written.
    if (AlsoLeft) left_ = Left(scratch, floats.rows, floats.cols + kLanes);
  }

  // Sets some rows of `Vectors` neighbouring vectors to value(row, which vector). The first row is even. Calls go from
  // left to right, and `Vectors` is 1 or even.
  template <int Vectors, class Value>
  FS_INLINE void fill(Range rows, Index col, Value value) {
#ifdef FS_BF16
    float* right[Vectors];
    Index steps[Vectors];
    for (int v = 0; v < Vectors; ++v) {
      const Index at = col + v * kLanes;
      const Matrix within = panel(at / kPanel * kPanel);
      right[v] = within.data + at % kPanel, steps[v] = within.stride;
    }
    const Matrix left = left_.room_.columns({col / 2, Vectors * kLanes / 2});
    const auto two_rows = [&](Index row, auto both) __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; v += 2) {
        Vec upper[2] = {}, lower[2] = {};
#pragma GCC unroll 2
        for (int i = 0; i < (Vectors > 1 ? 2 : 1); ++i) {
          upper[i] = value(row, v + i);
          if (both) lower[i] = value(row + 1, v + i);
          store(right[v + i] + row / 2 * steps[v + i], pair_lanes(upper[i], lower[i]));
        }
        if (AlsoLeft) store(left[row] + v * kLanes / 2, pair_neighbours(upper[0], upper[1]));
        if (AlsoLeft && both) store(left[row + 1] + v * kLanes / 2, pair_neighbours(lower[0], lower[1]));
      }
    };
    Index row = rows.first;
    for (; row + 1 < rows.end(); row += 2) two_rows(row, std::true_type());
    if (row < rows.end()) two_rows(row, std::false_type());
#else
    const Matrix to = floats_.columns({col, Vectors * kLanes});
    for (Index row = rows.first; row < rows.end(); ++row) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) store(to[row] + v * kLanes, value(row, v));
    }
#endif
  }

  // Each may be called once, when all has been filled.
  Right right() const {
    if (kComputedInPlace) return Right(View(floats_));
    const Index filled = ceil_div(floats_.rows, kPerWord);
    for (Index col = 0; col < floats_.cols; col += kPanel) {
      fs::fill(panel(col).slice({filled, right_.words_ - filled}), 0);
      arrange_right(panel(col));
    }
    return right_;
  }

  // The first `depth` columns. Those after them must be finite, as they may be multiplied by zero.
  Left left(Index depth) const {
    Left made = left_;
    if (kComputedInPlace) return made.words_ = floats_.columns({0, depth}), made;
    const Matrix words = left_.room_.slice({0, floats_.rows}).columns({0, words_in(depth)});
    const Index filled = std::min(words.cols, floats_.cols / kPerWord);
    if (filled < words.cols) fs::fill(words.columns({filled, words.cols - filled}), 0);
    arrange_left(words);
    return made.words_ = words, made;
  }

 private:
  Matrix panel(Index col) const {
    const Index width = std::min(kPanel, floats_.cols - col);
    return {right_.room_ + col * right_.words_, right_.words_, width, width};
  }

  Matrix floats_;
  Left left_;
  Right right_;
};

}  // namespace fs
