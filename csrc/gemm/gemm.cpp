// Cutting a product into strips that suit the caches.
#include "tile.h"

namespace fs {

// This much of a panel stays in L1, while this many rows of a pass it from L2.
constexpr Index kBlockWords = kPanel > 32 ? 128 : 256, kBlockRows = 288;

struct Multiply {
  static void run(const Left& a, const Right& b, Matrix c, Start start) {
    const Split heights = Split::at_most(c.rows, kBlockRows, kTileRows);
    const Split depths = Split::at_most(b.words_, kBlockWords, kWordStep);
    const auto across = [&](Index col) { return Range{col, std::min(kPanel, c.cols - col)}; };
    for (Index i = 0; i < heights.parts; ++i) {
      for (Index k = 0; k < depths.parts; ++k) {
        const Range rows = heights[i], words = depths[k];
        const View left = a.words_.block(rows, words);
        for (Index col = 0; col < c.cols; col += kPanel) {
          const Matrix out = c.slice(rows).columns(across(col));
          const View panel = b.panel(across(col)).block(words, {0, out.cols});
          const float* next = b.room_ && col + kPanel < c.cols ? b.panel(across(col + kPanel))[words.first] : nullptr;
          multiply_strip({left, panel, out, k ? onto(out) : start.at(rows.first, col), next});
        }
      }
    }
  }
};

void gemm(const Left& a, const Right& b, Matrix c, Start start) { Multiply::run(a, b, c, start); }

void gemm(View a, const Right& b, Matrix c, Start start) {
  Scratch scratch;
  gemm(Left(a, scratch), b, c, start);
}

void gemm(const Left& a, View b, Matrix c, Start start) {
  Scratch scratch;
  gemm(a, Right(b, scratch), c, start);
}

Multiplier::Multiplier() { enter(before_); }
Multiplier::~Multiplier() { leave(before_); }

}  // namespace fs
