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
  Matrix matrix(Index i = 0) const {
    return *this ? Matrix{floats() + offset(i, 0), size[1], size[2], stride[1]} : Matrix{};
  }

  // Move `count` neighbouring elements.
  void read(Index offset, Index count, float* to) const;
  void write(Index offset, Index count, const float* from) const;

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
  void each_piece(Body body) const {
    for (Index at = 0, row = count ? first / n : 0, col = first - row * n; at < count; ++row, col = 0) {
      const Index length = std::min(count - at, n - col);
      body(row, col, length, at);
      at += length;
    }
  }

  // Calls body(row, column, index in the tile).
  template <class Body>
  void each_token(Body body) const {
    each_piece([&](Index row, Index col, Index length, Index at) {
      for (Index i = 0; i < length; ++i) body(row, col + i, at + i);
    });
  }
};

inline Tile whole_row(Index row, Index n) { return {row * n, n, n}; }

// A tensor's tokens cut into tiles whose activations fit in L2.
struct Tiling {
  static constexpr Index kTokens = 96;
  Index tokens, n;

  explicit Tiling(const Tensor& x) : tokens(x.size[0] * x.size[1]), n(x.size[1]) {}
  Index count() const { return ceil_div(tokens, kTokens); }
  Tile operator[](Index i) const { return {i * kTokens, std::min(kTokens, tokens - i * kTokens), n}; }
};

Matrix read_tokens(const Tensor& from, Tile tile, Scratch& scratch);

// Does nothing if `to` is absent.
void write_tokens(Matrix from, const Tensor& to, Tile tile);

// The same for a channel-major tensor, [channels, rows, n].
Matrix read_channels(const Tensor& from, Tile tile, Scratch& scratch);
void write_channels(Matrix from, const Tensor& to, Tile tile);

// Multiplies each token by its entry in a [rows, n] mask, if there is one.
void apply_mask(const Tensor& mask, Tile tile, Matrix tokens);
void expect_mask(const Tensor& mask, Index rows, Index n);

// The dropout and the residual connection around an op: out = addend + scale * update. In backward the addend goes
// onto the input's gradient instead. Either may be absent.
struct Epilogue {
  Tensor scale, addend;

  void expect(const Variable& x, const Variable& out, bool backward) const;
  void apply_scale(Tile tile, Matrix update) const;
  void add_and_write(Matrix values, const Tensor& to, Tile tile) const;

  void write_update(Matrix update, const Variable& out, Tile tile) const {
    apply_scale(tile, update);
    add_and_write(update, out.value, tile);
  }
  Matrix read_gradient(const Variable& out, Tile tile, Scratch& scratch) const {
    Matrix gradient = read_tokens(out.grad, tile, scratch);
    apply_scale(tile, gradient);
    return gradient;
  }
};

}  // namespace fs
