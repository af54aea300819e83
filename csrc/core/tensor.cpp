#include "tensor.h"

namespace fs {

Tensor Tensor::narrow(int axis, Range range) const {
  Tensor part = *this;
  if (*this) typed([&](auto* elements) { part.data = elements + range.first * stride[axis]; });
  part.size[axis] = range.count;
  return part;
}

void Tensor::read(Index offset, Index count, float* to) const {
  typed([&](auto* elements) { copy(elements + offset, count, to); });
}

void Tensor::write(Index offset, Index count, const float* from) const {
  typed([&](auto* elements) { copy(from, count, elements + offset); });
}

void Tensor::read_block(Index i, Range down, Range across, Matrix to, bool transposed) const {
  typed([&](auto* elements) {
    const auto block = view(elements, i).block(down, across), from = transposed ? block.t() : block;
    const auto stored = from.by_rows() ? from : from.t();
    Scratch scratch;
    const Matrix floats = from.by_rows() ? to : scratch.matrix(stored.rows, stored.cols);
    for (Index row = 0; row < stored.rows; ++row) copy(stored[row], stored.cols, floats[row]);
    if (!from.by_rows()) copy(floats.t(), to);
  });
}

void Tensor::write_block(Index i, Range down, Range across, View from) const {
  const bool by_rows = stride[2] == 1 || size[2] <= 1;
  Scratch scratch;
  View stored = by_rows ? from : from.t();
  if (!stored.by_rows()) {
    const Matrix turned = scratch.matrix(stored.rows, stored.cols);
    copy(stored, turned);
    stored = turned;
  }
  const Index first = offset(i, down.first, across.first), step = stride[by_rows ? 1 : 2];
  for (Index row = 0; row < stored.rows; ++row) write(first + row * step, stored.cols, stored[row]);
}

void Tensor::expect_shape(Index a, Index b, Index c, const char* message) const {
  require(!*this || (size[0] == a && size[1] == b && size[2] == c), message);
}

void Tensor::expect(Index a, Index b, Index c, const char* message) const {
  expect_shape(a, b, c, message);
  require(!*this || stride[2] == 1 || c == 1 || a * b * c == 0, "a tensor's last axis is not contiguous");
}

Tiling::Tiling(Tile all, Index width, Index workers) : all_(all) {
  constexpr Index kUnit = 16, kFewest = 48, kMostFloats = 96 * 256;
  const Index most = std::clamp<Index>(kMostFloats / std::max<Index>(1, width) / kFewest, 2, 6) * kFewest;
  split_ = Split::at_most(all.count, most, kUnit);
  split_.parts = std::max(split_.parts, std::min(round_up(split_.parts, workers), all.count / kUnit));
}

Matrix read_tokens(const Tensor& from, Tile tile, Scratch& scratch) {
  const Matrix to = scratch.matrix(tile.count, from.size[2]);
  each_token(from, tile, [&](Index i, auto* token) { copy(token, to.cols, to[i]); });
  return to;
}

void write_tokens(Matrix from, const Tensor& to, Tile tile) {
  if (to) each_token(to, tile, [&](Index i, auto* token) { copy(from[i], from.cols, token); });
}

namespace {

// Calls body(channel, pointer to a run of tokens, their number, index in the tile).
template <class Body>
FS_INLINE void each_run(const Tensor& t, Tile tile, Body body) {
  constexpr Index kAhead = 2;
  t.typed([&](auto* elements) {
    tile.each_piece([&](Index row, Index col, Index length, Index at) {
      for (Index c = 0; c < t.size[0]; ++c) {
        auto* run = elements + t.offset(c, row, col);
        if (c + kAhead < t.size[0])
          for (Index i = 0; i < length; i += 64 / sizeof *run) __builtin_prefetch(run + kAhead * t.stride[0] + i);
        body(c, run, length, at);
      }
    });
  });
}

}  // namespace

Matrix read_channels(const Tensor& from, Tile tile, Scratch& scratch) {
  const Matrix to = scratch.matrix(from.size[0], tile.count);
  each_run(from, tile, [&](Index c, auto* run, Index length, Index at) { copy(run, length, to[c] + at); });
  return to;
}

void write_channels(Matrix from, const Tensor& to, Tile tile) {
  each_run(to, tile, [&](Index c, auto* run, Index length, Index at) { copy(from[c] + at, length, run); });
}

Matrix transposed(Matrix m, Scratch& scratch) {
  const Matrix turned = scratch.matrix(m.cols, m.rows);
  copy(m.t(), turned);
  return turned;
}

const float* read_mask(const Tensor& mask, Tile tile, Scratch& scratch) {
  float* entries = scratch.floats(tile.count);
  tile.each_token([&](Index row, Index col, Index i) { entries[i] = mask ? mask.at(row, col) : 1; });
  return entries;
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

void Epilogue::write_update(Matrix update, const Variable& out, Tile tile) const {
  out.value.typed([&](auto* written) {
    addend.typed([&](auto* added) {
      tile.each_token([&](Index row, Index col, Index i) {
        const float *values = update[i], *factors = scale ? scale.floats() + scale.offset(row, col) : nullptr;
        const auto* before = token_at(addend, added, row, col);
        auto* token = token_at(out.value, written, row, col);
        each_vector(update.cols, [&](auto v) {
          const Vec value = factors ? v.get(values) * v.get(factors) : v.get(values);
          v.set(token, before ? value + v.get(before) : value);
        });
      });
    });
  });
}

Matrix Epilogue::read_gradient(const Variable& out, Tile tile, Scratch& scratch) const {
  if (!scale) return read_tokens(out.grad, tile, scratch);
  const Matrix gradient = scratch.matrix(tile.count, out.grad.size[2]);
  out.grad.typed([&](auto* elements) {
    tile.each_token([&](Index row, Index col, Index i) {
      const float* factors = scale.floats() + scale.offset(row, col);
      const auto* token = token_at(out.grad, elements, row, col);
      each_vector(gradient.cols, [&](auto v) { v.set(gradient[i], v.get(token) * v.get(factors)); });
    });
  });
  return gradient;
}

void Epilogue::add_and_write(Matrix values, const Tensor& to, Tile tile) const {
  if (to) Epilogue{{}, addend}.write_update(values, {to, {}}, tile);
}

}  // namespace fs
