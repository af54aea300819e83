// Float32 matrices in a thread's own memory, which is where all arithmetic happens.
#pragma once

#include <algorithm>

#include "../vec/vec.h"

namespace fs {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index first, count;
  Index end() const { return first + count; }
};

// A length cut into parts that are multiples of `unit`, but for the last, and that differ by one unit at most.
struct Split {
  Index total, parts, unit = 1;

  // As few parts as can be no longer than `most`, which is a multiple of the unit. There is always one.
  static Split at_most(Index total, Index most, Index unit = 1) {
    return {total, std::max<Index>(1, ceil_div(total, most)), unit};
  }
  Range operator[](Index i) const {
    if (parts == 1) return {0, total};
    const Index units = ceil_div(total, unit), first = units * i / parts * unit;
    return {first, std::min(total, units * (i + 1) / parts * unit) - first};
  }
};

// A matrix to be read, by rows or by columns: one of the two steps is 1.
template <class T>
struct ViewOf {
  const T* data;
  Index rows, cols, row_step, col_step;

  bool by_rows() const { return col_step == 1; }
  const T* operator[](Index row) const { return data + row * row_step; }
  ViewOf t() const { return {data, cols, rows, col_step, row_step}; }
  ViewOf block(Range down, Range across) const {
    return {data + down.first * row_step + across.first * col_step, down.count, across.count, row_step, col_step};
  }
};

using View = ViewOf<float>;

// A row-major matrix. It does not own its memory, and is false when it has none.
struct Matrix {
  float* data = nullptr;
  Index rows = 0, cols = 0, stride = 0;

  explicit operator bool() const { return data != nullptr; }
  operator View() const { return {data, rows, cols, stride, 1}; }
  float* operator[](Index row) const { return data + row * stride; }
  View t() const { return View(*this).t(); }
  Matrix slice(Range down) const { return data ? Matrix{data + down.first * stride, down.count, cols, stride} : *this; }
  Matrix columns(Range across) const { return data ? Matrix{data + across.first, rows, across.count, stride} : *this; }
};

// Calls body(row, lanes) over the whole of a matrix.
template <class Body>
FS_INLINE void each_vector(const Matrix& m, Body body) {
  for (Index i = 0; i < m.rows; ++i) each_vector(m.cols, [&](auto v) { body(i, v); });
}

inline void multiply(float* row, Index n, float factor) {
  each_vector(n, [&](auto v) { v.set(row, v.get(row) * factor); });
}

inline void add(const float* from, Index n, float* to) {
  each_vector(n, [&](auto v) { v.set(to, v.get(to) + v.get(from)); });
}

template <class From, class To>
FS_INLINE void copy(const From* from, Index n, To* to) {
  each_vector(n, [&](auto v) { v.set(to, v.get(from)); });
}

inline void fill(Matrix m, float value) {
  each_vector(m, [&](Index i, auto v) { v.set(m[i], splat(value)); });
}

// Copies a matrix that is stored either way. Every bit is kept, so this moves words too.
FS_NOINLINE inline void copy(View from, Matrix to) {
  if (from.by_rows()) {
    for (Index i = 0; i < from.rows; ++i) copy(from[i], from.cols, to[i]);
    return;
  }
  const View stored = from.t();
  const Index whole_rows = stored.rows / 8 * 8, whole_cols = stored.cols / 8 * 8;
  for (Index i = 0; i < whole_rows; i += 8)
    for (Index j = 0; j < whole_cols; j += 8) transpose8x8(stored[i] + j, stored.row_step, to[j] + i, to.stride);
  for (Index i = whole_cols < stored.cols ? 0 : whole_rows; i < stored.rows; ++i)
    for (Index j = i < whole_rows ? whole_cols : 0; j < stored.cols; ++j) to[j][i] = stored[i][j];
}

}  // namespace fs
