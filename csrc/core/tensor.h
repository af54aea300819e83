// The caller's tensors, and how tiles of them are moved in and out of float32 scratch.
#pragma once

#include "scratch.h"

namespace fs {

struct BadArgument {
  const char* message;
};

inline void require(bool holds, const char* message) {
  if (!holds) throw BadArgument{message};
}

// Three axes, with leading ones of size 1 where the tensor has fewer. An absent tensor is false. The layout is that
// of foldspeed/ops/native/library.py.
struct Tensor {
  enum Type : Index { kAbsent, kFloat32, kBFloat16 };

  void* data;
  Type type;
  Index size[3], stride[3];

  explicit operator bool() const { return type != kAbsent; }
  Index offset(Index i, Index j, Index k = 0) const { return i * stride[0] + j * stride[1] + k * stride[2]; }
  float* floats() const { return static_cast<float*>(data); }
  float at(Index j, Index k) const { return floats()[offset(0, j, k)]; }
  Matrix matrix() const { return *this ? Matrix{floats(), size[1], size[2], stride[1]} : Matrix{}; }
  Tensor narrow(int axis, Range range) const;

  // Calls body(pointer to the first element), which is a float or a Bf16.
  template <class Body>
  FS_INLINE void typed(Body body) const {
    type == kFloat32 ? body(floats()) : body(static_cast<Bf16*>(data));
  }

  // The matrix at one index of the first axis, if `is_matrices`.
  template <class T>
  ViewOf<T> view(const T* elements, Index i) const {
    const bool by_rows = stride[2] == 1 || size[2] <= 1;
    return {elements + offset(i, 0), size[1], size[2], by_rows ? stride[1] : 1, by_rows ? 1 : stride[2]};
  }
  bool is_matrices() const { return stride[2] == 1 || stride[1] == 1 || size[2] <= 1 || size[1] <= 1; }

  // Move `count` neighbouring elements.
  void read(Index offset, Index count, float* to) const;
  void write(Index offset, Index count, const float* from) const;

  // Moves a block of one matrix, in whichever order each side is stored.
  void read_block(Index i, Range down, Range across, Matrix to, bool transposed = false) const;
  void write_block(Index i, Range down, Range across, View from) const;

  // Each throws unless the tensor is absent or is as described. `expect` also wants the last axis contiguous.
  void expect_shape(Index a, Index b, Index c, const char* message) const;
  void expect(Index a, Index b, Index c, const char* message) const;
  void expect_float32(const char* message) const { require(type != kBFloat16, message); }
};

// A tensor and its gradient. Forward and backward take the same arguments: forward writes the outputs' values, and
// backward reads their gradients and writes those of the inputs that have one.
struct Variable {
  Tensor value, grad;

  const Tensor& either() const { return value ? value : grad; }
  Variable narrow(int axis, Range range) const { return {value.narrow(axis, range), grad.narrow(axis, range)}; }
  void expect(Index a, Index b, Index c, const char* message) const {
    value.expect(a, b, c, message);
    grad.expect(a, b, c, message);
  }
  void expect_float32(Index a, Index b, Index c, const char* message) const {
    expect(a, b, c, message);
    value.expect_float32(message);
    grad.expect_float32(message);
  }
};

// A run of tokens in a [rows, n, channels] tensor, counted row after row.
struct Tile {
  Index first, count, n;

  // Calls body(row, column, count, index in the tile) for each piece that lies in one row.
  template <class Body>
  FS_INLINE void each_piece(Body body) const {
    for (Index at = 0, row = count ? first / n : 0, col = first - row * n; at < count; ++row, col = 0) {
      const Index length = std::min(count - at, n - col);
      body(row, col, length, at);
      at += length;
    }
  }

  // Calls body(row, column, index in the tile).
  template <class Body>
  FS_INLINE void each_token(Body body) const {
    each_piece([&](Index row, Index col, Index length, Index at) {
      for (Index i = 0; i < length; ++i) body(row, col + i, at + i);
    });
  }
};

inline Tile whole_row(Index row, Index n) { return {row * n, n, n}; }

// Tokens cut into tiles whose activations fit in L2, and that so many workers can share evenly.
class Tiling {
 public:
  Tiling(Tile all, Index width, Index workers);
  Tiling(const Tensor& x, Index workers) : Tiling({0, x.size[0] * x.size[1], x.size[1]}, x.size[2], workers) {}

  Index count() const { return split_.total ? split_.parts : 0; }
  Range within(Index i) const { return split_[i]; }
  Tile operator[](Index i) const { return {all_.first + split_[i].first, split_[i].count, all_.n}; }

 private:
  Tile all_;
  Split split_;
};

// One token, or null if the tensor is absent. It asks for a later one ahead of time: those of a transposed tensor lie
// far apart, where the CPU does not look by itself.
template <class T>
FS_INLINE T* token_at(const Tensor& t, T* elements, Index row, Index col) {
  constexpr Index kAhead = 4;
  if (!t) return nullptr;
  T* token = elements + t.offset(row, col);
  if (col + kAhead < t.size[1])
    for (Index at = 0; at < t.size[2]; at += 64 / sizeof(T)) __builtin_prefetch(token + kAhead * t.stride[1] + at);
  return token;
}

// Calls body(index in the tile, pointer to the token).
template <class Body>
FS_INLINE void each_token(const Tensor& t, Tile tile, Body body) {
  t.typed([&](auto* elements) {
    tile.each_token([&](Index row, Index col, Index i) { body(i, token_at(t, elements, row, col)); });
  });
}

Matrix read_tokens(const Tensor& from, Tile tile, Scratch& scratch);

// Does nothing if `to` is absent.
void write_tokens(Matrix from, const Tensor& to, Tile tile);

// The same for a channel-major tensor, [channels, rows, n], and a matrix [channels, tokens].
Matrix read_channels(const Tensor& from, Tile tile, Scratch& scratch);
void write_channels(Matrix from, const Tensor& to, Tile tile);

Matrix transposed(Matrix m, Scratch& scratch);

// Each token's entry in a [rows, n] mask, or 1 if there is none.
const float* read_mask(const Tensor& mask, Tile tile, Scratch& scratch);
void expect_mask(const Tensor& mask, Index rows, Index n);

// The dropout and the residual connection around an op: out = addend + scale * update. In backward the addend goes
// onto the input's gradient instead. Either may be absent.
struct Epilogue {
  Tensor scale, addend;

  void expect(const Variable& x, const Variable& out, bool backward) const;
  void write_update(Matrix update, const Variable& out, Tile tile) const;
  Matrix read_gradient(const Variable& out, Tile tile, Scratch& scratch) const;

  // With no scale. It does nothing if `to` is absent.
  void add_and_write(Matrix values, const Tensor& to, Tile tile) const;
};

}  // namespace fs
