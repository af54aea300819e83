// Float32 matrices in a thread's own memory, which is where all arithmetic happens.
#pragma once

#include <algorithm>

#include "../vec/vec.h"

namespace fs {

inline Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A matrix to be read, by rows or by columns: one of the two steps is 1.
struct View {
  const float* data;
  Index rows, cols, row_step, col_step;

  View t() const { return {data, cols, rows, col_step, row_step}; }
  View block(Index row, Index height, Index col, Index width) const {
    return {data + row * row_step + col * col_step, height, width, row_step, col_step};
  }
};

// A row-major matrix. It does not own its memory, and is false when it has none.
struct Matrix {
  float* data = nullptr;
  Index rows = 0, cols = 0, stride = 0;

  explicit operator bool() const { return data != nullptr; }
  operator View() const { return {data, rows, cols, stride, 1}; }
  float* operator[](Index row) const { return data + row * stride; }
  View t() const { return View(*this).t(); }
  Matrix slice(Index first, Index count) const {
    return data ? Matrix{data + first * stride, count, cols, stride} : *this;
  }
  Matrix columns(Index first, Index count) const { return {data + first, rows, count, stride}; }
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

inline void copy(const float* from, Index n, float* to) {
  each_vector(n, [&](auto v) { v.set(to, v.get(from)); });
}

inline void transpose(const float* from, Index from_stride, Index rows, Index cols, float* to, Index to_stride) {
  const Index whole_rows = rows / 8 * 8, whole_cols = cols / 8 * 8;
  for (Index i = 0; i < whole_rows; i += 8)
    for (Index j = 0; j < whole_cols; j += 8)
      transpose8x8(from + i * from_stride + j, from_stride, to + j * to_stride + i, to_stride);
  for (Index i = whole_cols < cols ? 0 : whole_rows; i < rows; ++i)
    for (Index j = i < whole_rows ? whole_cols : 0; j < cols; ++j) to[j * to_stride + i] = from[i * from_stride + j];
}

}  // namespace fs
