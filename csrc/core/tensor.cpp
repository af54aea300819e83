#include "tensor.h"

namespace fs {

namespace {

constexpr Index kPrefetchTokens = 6;

// Tokens of a transposed tensor lie far apart, where the CPU does not look ahead by itself.
void prefetch(const Tensor& t, Index row, Index col) {
  col += kPrefetchTokens;
  if (t.stride[1] == t.size[2] || col >= t.size[1]) return;
  const Index element = t.type == Tensor::kFloat32 ? 4 : 2;
  const char* token = static_cast<const char*>(t.data) + t.offset(row, col) * element;
  for (Index at = 0; at < t.size[2] * element; at += 64) __builtin_prefetch(token + at);
}

}  // namespace

void Tensor::read(Index offset, Index count, float* to) const {
  if (type == kFloat32) return copy(floats() + offset, count, to);
  const uint16_t* from = static_cast<const uint16_t*>(data) + offset;
  for (Index i = 0; i < count; ++i) {
    const uint32_t bits = uint32_t(from[i]) << 16;
    std::memcpy(to + i, &bits, sizeof bits);
  }
}

void Tensor::write(Index offset, Index count, const float* from) const {
  if (type == kFloat32) return copy(from, count, floats() + offset);
  uint16_t* to = static_cast<uint16_t*>(data) + offset;
  for (Index i = 0; i < count; ++i) {
    uint32_t bits;
    std::memcpy(&bits, from + i, sizeof bits);
    to[i] = uint16_t(round_to_bf16(bits) >> 16);
  }
}

void Tensor::expect_shape(Index a, Index b, Index c, const char* message) const {
  require(!*this || (size[0] == a && size[1] == b && size[2] == c), message);
}

void Tensor::expect(Index a, Index b, Index c, const char* message) const {
  expect_shape(a, b, c, message);
  require(!*this || stride[2] == 1 || c == 1 || a * b * c == 0, "a tensor's last axis is not contiguous");
}

Matrix read_tokens(const Tensor& from, Tile tile, Scratch& scratch) {
  const Matrix to = scratch.matrix(tile.count, from.size[2]);
  tile.each_token([&](Index row, Index col, Index i) {
    prefetch(from, row, col);
    from.read(from.offset(row, col), to.cols, to[i]);
  });
  return to;
}

void write_tokens(Matrix from, const Tensor& to, Tile tile) {
  if (!to) return;
  tile.each_token([&](Index row, Index col, Index i) {
    prefetch(to, row, col);
    to.write(to.offset(row, col), from.cols, from[i]);
  });
}

Matrix read_channels(const Tensor& from, Tile tile, Scratch& scratch) {
  const Matrix to = scratch.matrix(tile.count, from.size[0]);
  Scratch inner;
  const Matrix planes = inner.matrix(to.cols, to.rows);
  tile.each_piece([&](Index row, Index col, Index length, Index at) {
    for (Index c = 0; c < planes.rows; ++c) from.read(from.offset(c, row, col), length, planes[c] + at);
  });
  transpose(planes.data, planes.stride, planes.rows, planes.cols, to.data, to.stride);
  return to;
}

void write_channels(Matrix from, const Tensor& to, Tile tile) {
  Scratch scratch;
  const Matrix planes = scratch.matrix(from.cols, from.rows);
  transpose(from.data, from.stride, from.rows, from.cols, planes.data, planes.stride);
  tile.each_piece([&](Index row, Index col, Index length, Index at) {
    for (Index c = 0; c < planes.rows; ++c) to.write(to.offset(c, row, col), length, planes[c] + at);
  });
}

void apply_mask(const Tensor& mask, Tile tile, Matrix tokens) {
  if (!mask) return;
  tile.each_token([&](Index row, Index col, Index i) {
    if (const float factor = mask.at(row, col); factor != 1) multiply(tokens[i], tokens.cols, factor);
  });
}

void expect_mask(const Tensor& mask, Index rows, Index n) {
  mask.expect_shape(1, rows, n, "the mask is not [rows, n]");
  mask.expect_float32("the mask is not float32");
}

void Epilogue::expect(const Variable& x, const Variable& out, bool backward) const {
  require(bool(backward ? out.grad : out.value), "the output is missing");
  const Index *input = x.either().size, *output = out.either().size, *added = backward ? input : output;
  scale.expect(output[0], output[1], output[2], "the dropout scale is not the shape of the output");
  scale.expect_float32("the dropout scale is not float32");
  addend.expect(added[0], added[1], added[2], "the residual is not the shape of the output");
}

void Epilogue::apply_scale(Tile tile, Matrix update) const {
  if (!scale) return;
  tile.each_token([&](Index row, Index col, Index i) {
    const float* factors = scale.floats() + scale.offset(row, col);
    each_vector(update.cols, [&](auto v) { v.set(update[i], v.get(update[i]) * v.get(factors)); });
  });
}

void Epilogue::add_and_write(Matrix values, const Tensor& to, Tile tile) const {
  if (addend && to) {
    Scratch scratch;
    float* token = scratch.floats(values.cols);
    tile.each_token([&](Index row, Index col, Index i) {
      prefetch(addend, row, col);
      addend.read(addend.offset(row, col), values.cols, token);
      add(token, values.cols, values[i]);
    });
  }
  write_tokens(values, to, tile);
}

}  // namespace fs
