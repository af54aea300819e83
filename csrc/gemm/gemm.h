// The one matrix multiply, on one thread. Most of the time is spent here.
//
// Operands are laid out in 32-bit words along the axis that is summed. A word is one float32, or with FS_BF16 two
// bfloat16 values; sums are float32 either way. Nothing outside this folder knows the difference.
#pragma once

#include "../core/scratch.h"

namespace fs {

// What the sums start from: nothing, one row for all (a bias), or a matrix (which may be the result itself).
struct Start {
  const float* data = nullptr;
  Index stride = 0;

  Start at(Index row, Index col) const { return {data ? data + row * stride + col : nullptr, stride}; }
};

inline Start onto(Matrix c, bool really = true) { return really ? Start{c.data, c.stride} : Start{}; }

// The left operand of a product, [rows, depth].
class Left {
 public:
  Left() = default;

  // Room for `pack` to fill.
  Left(Scratch& scratch, Index most_rows, Index most_depth);

  // With no copy, if the inner loop can read it where it is. Then `a` must stay as it is.
  Left(View a, Scratch& scratch);

  template <class T>
  const Left& pack(ViewOf<T> a);

  Index rows() const { return words_.rows; }

 private:
  friend struct Multiply;
  template <bool>
  friend class Computed;
  Matrix room_;
  View words_{};
};

// The right operand, [depth, cols]. Packed, it is in panels of a few vectors' width, each top to bottom.
class Right {
 public:
  Right() = default;
  Right(Scratch& scratch, Index most_depth, Index most_cols);

  // As for Left. `b` must be in scratch, since whole vectors are read past its last column.
  Right(View b, Scratch& scratch);

  template <class T>
  const Right& pack(ViewOf<T> b);

 private:
  friend struct Multiply;
  template <bool>
  friend class Computed;
  explicit Right(View b) : unpacked_(b), words_(b.rows) {}
  View panel(Range cols) const;

  float* room_ = nullptr;
  View unpacked_{};
  Index words_ = 0;
};

// c = start + a b
void gemm(const Left& a, const Right& b, Matrix c, Start start = {});

// The same, for an operand that is used once.
void gemm(View a, const Right& b, Matrix c, Start start = {});
void gemm(const Left& a, View b, Matrix c, Start start = {});

// A thread may multiply only while it holds one of these. It readies the CPU, and puts it back as it was.
class Multiplier {
 public:
  Multiplier();
  ~Multiplier();
  Multiplier(const Multiplier&) = delete;

 private:
  alignas(64) char before_[64];
};

}  // namespace fs
