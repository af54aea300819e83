#include "layers.h"

#include <cmath>

namespace fs {

namespace {

constexpr Index kNormGroup = 8;  // Tokens whose sums overlap in time, and that stay in L1 between passes.

float* values_or(const Tensor& tensor, float otherwise, Index width, Scratch& scratch) {
  if (tensor) return tensor.floats();
  float* filled = scratch.floats(width);
  std::fill_n(filled, width, otherwise);
  return filled;
}

// total += the sum over rows of term(row, lanes). A few rows are summed apart first, which loses less to rounding.
template <class Term>
FS_INLINE void add_column_sums(Index rows, Index cols, float* total, Term term) {
  constexpr Index kRows = 48;
  for (Index first = 0; first < rows; first += kRows) {
    const Index end = std::min(rows, first + kRows);
    each_vector(cols, [&](auto v) {
      Vec even{}, odd{};
      Index i = first;
      for (; i + 1 < end; i += 2) even += term(i, v), odd += term(i + 1, v);
      if (i < end) even += term(i, v);
      v.set(total, v.get(total) + (even + odd));
    });
  }
}

void add_column_sums(View m, float* total) {
  if (m.by_rows()) return add_column_sums(m.rows, m.cols, total, [&](Index i, auto v) { return v.get(m[i]); });
  for (Index col = 0; col < m.cols; ++col) {
    Vec sum{};
    each_vector(m.rows, [&](auto v) { sum += v.get(m.t()[col]); });
    total[col] += sum_of(sum);
  }
}

}  // namespace

void Affine::expect_linear(Index outputs, Index inputs) const {
  weight.expect_float32(1, outputs, inputs, "a weight does not fit the width of its input or of its output");
  bias.expect_float32(1, 1, outputs, "a bias does not fit its weight");
}

Norm::Norm(Team& team, const Affine& affine, Index width, double eps) : eps_(float(eps)), backward_(team.backward()) {
  affine.weight.expect_float32(1, 1, width, "a norm's weight does not have one float32 per channel");
  affine.bias.expect_float32(1, 1, width, "a norm's bias does not have one float32 per channel");
  weight_ = values_or(affine.weight.value, 1, width, team.shared());
  bias_ = values_or(affine.bias.value, 0, width, team.shared());
  weight_sum_ = team.sum(affine.weight.grad);
  bias_sum_ = team.sum(affine.bias.grad);
}

Norm::Result Norm::start(Matrix x, const Task& task) const {
  return {backward_ ? task.scratch.matrix(x.rows, x.cols) : x, x, task.scratch.floats(x.rows)};
}

// `unit` holds the tokens as they came, and `inverse` their sums.
void Norm::normalise(const Result& result, Range tokens) const {
  const Matrix x = result.unit.slice(tokens), y = result.y.slice(tokens);
  const float share = 1.f / float(x.cols), *weight = weight_, *bias = bias_;
  float mean[kNormGroup], *inverse = result.inverse + tokens.first;
  for (Index i = 0; i < x.rows; ++i) {
    const float centre = mean[i] = inverse[i] * share;
    Vec total{};
    each_vector(x.cols, [&](auto v) {
      const Vec centred = v.pad(v.get(x[i]) - centre, 0);
      total += centred * centred;
    });
    inverse[i] = 1.f / std::sqrt(sum_of(total) * share + eps_);
  }
  for (Index i = 0; i < x.rows; ++i) {
    const float centre = mean[i], factor = inverse[i];
    each_vector(x.cols, [&](auto v) {
      const Vec unit = (v.get(x[i]) - centre) * factor;
      if (y.data != x.data) v.set(x[i], unit);
      v.set(y[i], unit * v.get(weight) + v.get(bias));
    });
  }
}

Norm::Result Norm::forward(const Tensor& x, Tile tile, const Task& task) const {
  const Matrix copied = task.scratch.matrix(tile.count, x.size[2]);
  const Result result = start(copied, task);
  each_token(x, tile, [&](Index i, auto* token) {
    Vec total{};
    each_vector(copied.cols, [&](auto v) {
      const Vec value = v.get(token);
      total += value;
      v.set(copied[i], value);
    });
    result.inverse[i] = sum_of(total);
    const Index held = i % kNormGroup + 1;
    if (held == kNormGroup || i + 1 == tile.count) normalise(result, {i + 1 - held, held});
  });
  return result;
}

Norm::Result Norm::forward(Matrix x, const Task& task) const {
  const Result result = start(x, task);
  for (Index first = 0; first < x.rows; first += kNormGroup) {
    const Range tokens{first, std::min(kNormGroup, x.rows - first)};
    for (Index i = first; i < tokens.end(); ++i) {
      Vec total{};
      each_vector(x.cols, [&](auto v) { total += v.get(x[i]); });
      result.inverse[i] = sum_of(total);
    }
    normalise(result, tokens);
  }
  return result;
}

void Norm::backward(const Result& result, Matrix gradient, const Task& task) const {
  const float share = 1.f / float(gradient.cols), *weight = weight_;
  for (Index first = 0; first < gradient.rows; first += kNormGroup) {
    const Range tokens{first, std::min(kNormGroup, gradient.rows - first)};
    const Matrix unit = result.unit.slice(tokens), d = gradient.slice(tokens);
    const auto along_unit = [&](Index i, auto v) { return v.get(d[i]) * v.get(unit[i]); };
    if (weight_sum_) add_column_sums(d.rows, d.cols, weight_sum_.of(task)[0], along_unit);
    if (bias_sum_) add_column_sums(d, bias_sum_.of(task)[0]);
    float means[kNormGroup], slopes[kNormGroup];
    for (Index i = 0; i < d.rows; ++i) {
      Vec total{}, along{};
      each_vector(d.cols, [&](auto v) {
        const Vec scaled = v.get(d[i]) * v.get(weight);
        total += scaled;
        along += scaled * v.get(unit[i]);
      });
      means[i] = sum_of(total) * share, slopes[i] = sum_of(along) * share;
    }
    for (Index i = 0; i < d.rows; ++i) {
      const float mean = means[i], slope = slopes[i], inverse = result.inverse[first + i];
      each_vector(d.cols, [&](auto v) {
        v.set(d[i], (v.get(d[i]) * v.get(weight) - mean - v.get(unit[i]) * slope) * inverse);
      });
    }
  }
}

Linear::Linear(Team& team, const Affine& affine, Index inputs, int use)
    : present_(bool(affine.weight.value)),
      inputs_(inputs),
      outputs_(affine.weight.value.size[1]),
      bias_(affine.bias.value.floats()) {
  require(present_ || use & kOptional, "a weight is missing");
  if (!present_) return;
  affine.expect_linear(outputs_, inputs);
  const View weight = affine.weight.value.matrix();
  const auto pack = [&](auto& operand, View from) {
    operand = {team.shared(), from.rows, from.cols};
    team.prepare([&operand, from] { operand.pack(from); });
  };
  if (!(team.backward() && use & kLast)) use & kChannelMajor ? pack(left_, weight) : pack(transposed_, weight.t());
  if (team.backward()) pack(plain_, weight);
  weight_sum_ = team.sum(affine.weight.grad);
  bias_sum_ = team.sum(affine.bias.grad);
}

void Linear::forward(const Left& x, Matrix y, bool onto_y) const {
  gemm(x, transposed_, y, onto_y ? onto(y) : Start{bias_, 0});
}

Matrix Linear::forward(const Left& x, const Task& task) const {
  const Matrix y = task.scratch.matrix(x.rows(), outputs_);
  forward(x, y);
  return y;
}

Matrix Linear::forward(const Right& transposed_x, Index tokens, const Task& task) const {
  const Matrix y = task.scratch.matrix(outputs_, tokens);
  gemm(left_, transposed_x, y);
  return y;
}

void Linear::input_gradient(View dy, Matrix& dx, const Task& task) const {
  const bool started = bool(dx);
  if (!started) dx = task.scratch.matrix(dy.rows, inputs_);
  gemm(dy, plain_, dx, onto(dx, started));
}

void Linear::weight_gradient(const Right& x, View dy, const Task& task) const {
  if (weight_sum_) gemm(dy.t(), x, weight_sum_.of(task), onto(weight_sum_.of(task)));
  if (bias_sum_) add_column_sums(dy, bias_sum_.of(task)[0]);
}

void apply_gate(Matrix logits, Matrix values) {
  each_vector(logits, [&](Index i, auto v) { v.set(values[i], v.get(values[i]) * sigmoid(v.get(logits[i]))); });
}

void open_gate(Matrix logits, Matrix gradient) {
  each_vector(logits, [&](Index i, auto v) {
    const Vec open = sigmoid(v.get(logits[i]));
    v.set(logits[i], open);
    v.set(gradient[i], v.get(gradient[i]) * open);
  });
}

void differentiate_gate(Matrix opening, Matrix values, Matrix gradient) {
  each_vector(opening, [&](Index i, auto v) {
    const Vec open = v.get(opening[i]), value = v.get(values[i]);
    v.set(values[i], value * open);
    v.set(opening[i], v.get(gradient[i]) * value * (1.f - open));
  });
}

}  // namespace fs
