#include "layers.h"

#include <cmath>

namespace fs {

namespace {

float* values_or(const Tensor& tensor, float otherwise, Index width, Scratch& scratch) {
  if (tensor) return tensor.floats();
  float* filled = scratch.floats(width);
  std::fill_n(filled, width, otherwise);
  return filled;
}

// total += the sum over rows of term(row, lanes). A tile is summed apart first, which loses less to rounding.
template <class Term>
void add_column_sums(const Matrix& m, float* total, Term term) {
  each_vector(m.cols, [&](auto v) {
    Vec even{}, odd{};
    Index i = 0;
    for (; i + 1 < m.rows; i += 2) even += term(i, v), odd += term(i + 1, v);
    if (i < m.rows) even += term(i, v);
    v.set(total, v.get(total) + (even + odd));
  });
}

}  // namespace

Norm::Norm(Team& team, const Affine& affine, Index width, double eps) : eps_(float(eps)), backward_(team.backward()) {
  affine.weight.expect_float32(1, 1, width, "a norm's weight does not have one float32 per channel");
  affine.bias.expect_float32(1, 1, width, "a norm's bias does not have one float32 per channel");
  weight_ = values_or(affine.weight.value, 1, width, team.shared());
  bias_ = values_or(affine.bias.value, 0, width, team.shared());
  weight_sum_ = team.sum(affine.weight.grad);
  bias_sum_ = team.sum(affine.bias.grad);
}

Norm::Result Norm::forward(Matrix x, const Task& task) const {
  const Matrix y = backward_ ? task.scratch.matrix(x.rows, x.cols) : x;
  float *mean = task.scratch.floats(x.rows), *inverse = task.scratch.floats(x.rows);
  const float share = 1.f / float(x.cols), *weight = weight_, *bias = bias_;
  // Three loops, so that one token's sums overlap with the next one's.
  for (Index i = 0; i < x.rows; ++i) {
    Vec total{};
    each_vector(x.cols, [&](auto v) { total += v.get(x[i]); });
    mean[i] = sum_of(total) * share;
  }
  for (Index i = 0; i < x.rows; ++i) {
    Vec total{};
    each_vector(x.cols, [&](auto v) {
      const Vec centred = v.pad(v.get(x[i]) - mean[i], 0);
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
  return {y, x, inverse};
}

void Norm::backward(const Result& result, Matrix gradient, const Task& task) const {
  const Matrix unit = result.unit;
  const auto along_unit = [&](Index i, auto v) { return v.get(gradient[i]) * v.get(unit[i]); };
  if (weight_sum_) add_column_sums(gradient, weight_sum_.of(task)[0], along_unit);
  if (bias_sum_) add_column_sums(gradient, bias_sum_.of(task)[0], [&](Index i, auto v) { return v.get(gradient[i]); });
  const float share = 1.f / float(unit.cols), *weight = weight_;
  for (Index i = 0; i < unit.rows; ++i) {
    Vec total{}, along{};
    each_vector(unit.cols, [&](auto v) {
      const Vec scaled = v.get(gradient[i]) * v.get(weight);
      total += scaled;
      along += scaled * v.get(unit[i]);
    });
    const float mean = sum_of(total) * share, slope = sum_of(along) * share, inverse = result.inverse[i];
    each_vector(unit.cols, [&](auto v) {
      v.set(gradient[i], (v.get(gradient[i]) * v.get(weight) - mean - v.get(unit[i]) * slope) * inverse);
    });
  }
}

Linear::Linear(Team& team, const Affine& affine, Index inputs, Use use)
    : present_(bool(affine.weight.value)),
      inputs_(inputs),
      outputs_(affine.weight.value.size[1]),
      bias_(affine.bias.value.floats()) {
  require(present_ || use == kOptional, "a weight is missing");
  if (!present_) return;
  affine.weight.expect_float32(1, outputs_, inputs, "a weight does not fit the width of its input");
  affine.bias.expect_float32(1, 1, outputs_, "a bias does not fit its weight");
  const Matrix weight = affine.weight.value.matrix();
  if (!team.backward() || use != kLast) team.pack(weight.t(), transposed_);
  if (team.backward()) team.pack(weight, plain_);
  weight_sum_ = team.sum(affine.weight.grad);
  bias_sum_ = team.sum(affine.bias.grad);
}

Matrix Linear::forward(Matrix x, const Task& task) const {
  const Matrix y = task.scratch.matrix(x.rows, outputs_);
  gemm(x, transposed_, y, {bias_, 0});
  return y;
}

void Linear::input_gradient(Matrix dy, Matrix& dx, const Task& task) const {
  const bool started = bool(dx);
  if (!started) dx = task.scratch.matrix(dy.rows, inputs_);
  gemm(dy, plain_, dx, onto(dx, started));
}

void Linear::weight_gradient(Matrix x, Matrix dy, const Task& task) const {
  if (weight_sum_) gemm(dy.t(), x, weight_sum_.of(task), onto(weight_sum_.of(task)));
  if (bias_sum_) add_column_sums(dy, bias_sum_.of(task)[0], [&](Index i, auto v) { return v.get(dy[i]); });
}

Gate::Gate(Team& team, const Affine& affine, Index inputs, Index outputs)
    : linear_(team, affine, inputs, Linear::kOptional) {
  require(!linear_ || linear_.outputs() == outputs, "a gate is not as wide as what it gates");
}

void Gate::forward(Matrix y, Matrix values, const Task& task) const {
  if (!linear_) return;
  const Matrix logits = linear_.forward(y, task);
  each_vector(values, [&](Index i, auto v) { v.set(values[i], v.get(values[i]) * sigmoid(v.get(logits[i]))); });
}

Matrix Gate::opening(Matrix y, const Task& task) const {
  if (!linear_) return {};
  const Matrix open = linear_.forward(y, task);
  each_vector(open, [&](Index i, auto v) { v.set(open[i], sigmoid(v.get(open[i]))); });
  return open;
}

void Gate::pass_gradient(Matrix opening, Matrix gradient) {
  each_vector(opening, [&](Index i, auto v) { v.set(gradient[i], v.get(gradient[i]) * v.get(opening[i])); });
}

void Gate::backward(Matrix y, Matrix opening, Matrix values, Matrix gradient, Matrix& dy, const Task& task) const {
  if (!linear_) return;
  each_vector(values, [&](Index i, auto v) {
    const Vec open = v.get(opening[i]), value = v.get(values[i]);
    v.set(values[i], value * open);
    v.set(opening[i], v.get(gradient[i]) * value * (1.f - open));
  });
  linear_.backward(y, opening, dy, task);
}

}  // namespace fs
