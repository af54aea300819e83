// The one matrix multiply, on one thread. Nine tenths of the time is spent here.
//
// A build with FS_BF16_DOT rounds both operands to bfloat16 as it lays them out, two to a 32-bit word, and sums in
// float32. No other file knows the difference.
#pragma once

#include "scratch.h"

namespace fs {

// A right-hand operand in the order that the inner loop reads: panels of a few vectors' width, each top to bottom.
class Packed {
 public:
  Packed() = default;
  Packed(Scratch& scratch, Index most_rows, Index most_cols);
  const Packed& pack(View b);

 private:
  friend struct Multiply;
  float* data_ = nullptr;
  Index words_ = 0, cols_ = 0;
};

// What the sums start from: nothing, one row for all (a bias), or a matrix (which may be the result itself).
struct Start {
  const float* data = nullptr;
  Index stride = 0;
};

inline Start onto(Matrix c, bool really = true) { return really ? Start{c.data, c.stride} : Start{}; }

// c = start + a b
void gemm(View a, const Packed& b, Matrix c, Start start = {});

// The same, for a right-hand operand that is used once.
void gemm(View a, View b, Matrix c, Start start = {});

}  // namespace fs
