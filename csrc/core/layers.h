// The pieces that the ops are made of, each forward and backward on one tile of tokens.
#pragma once

#include "team.h"

namespace fs {

struct Affine {
  Variable weight, bias;

  // The same linear layer with only some of its outputs; or some of its inputs, of which the first have the bias.
  Affine outputs(Range part) const { return {weight.narrow(1, part), bias.narrow(2, part)}; }
  Affine inputs(Range part) const { return {weight.narrow(2, part), part.first ? Variable{} : bias}; }

  void expect_linear(Index outputs, Index inputs) const;
};

// Layer normalisation. Its weight and its bias may be absent.
class Norm {
 public:
  struct Result {
    Matrix y;
    Matrix unit;       // Zero mean and unit variance. Kept for backward only.
    float* inverse{};  // 1 / standard deviation, per token.
  };

  Norm(Team& team, const Affine& affine, Index width, double eps);

  Result forward(const Tensor& x, Tile tile, const Task& task) const;

  // Overwrites x.
  Result forward(Matrix x, const Task& task) const;

  // Turns the gradient of y into that of x.
  void backward(const Result& result, Matrix gradient, const Task& task) const;

 private:
  Result start(Matrix x, const Task& task) const;
  void normalise(const Result& result, Range tokens) const;

  float *weight_, *bias_;
  float eps_;
  bool backward_;
  Sum weight_sum_, bias_sum_;
};

// y = x W^T + b, with W as nn.Linear holds it. It is false if W is absent.
class Linear {
 public:
  enum Use {
    kPlain = 0,
    kOptional = 1,
    kLast = 2,          // Backward does not recompute it.
    kChannelMajor = 4,  // It gives y^T.
  };

  Linear(Team& team, const Affine& affine, Index inputs, int use = kPlain);
  Linear(const Linear&) = delete;

  explicit operator bool() const { return present_; }
  Index outputs() const { return outputs_; }
  float bias(Index output) const { return bias_ ? bias_[output] : 0; }

  // With `onto_y` it adds to y, and leaves the bias out.
  void forward(const Left& x, Matrix y, bool onto_y = false) const;
  Matrix forward(const Left& x, const Task& task) const;

  // For kChannelMajor: W x^T, with no bias.
  Matrix forward(const Right& transposed_x, Index tokens, const Task& task) const;

  // Adds the gradient of x to `dx`, which it first makes if that is false.
  void input_gradient(View dy, Matrix& dx, const Task& task) const;
  void weight_gradient(const Right& x, View dy, const Task& task) const;

  void backward(const Right& x, View dy, Matrix& dx, const Task& task) const {
    weight_gradient(x, dy, task);
    input_gradient(dy, dx, task);
  }

 private:
  bool present_;
  Index inputs_, outputs_;
  const float* bias_;
  Left left_;
  Right transposed_, plain_;
  Sum weight_sum_, bias_sum_;
};

// values *= sigmoid(logits)
void apply_gate(Matrix logits, Matrix values);

// Backward of that, in two steps. The first turns the logits into their sigmoid, and the gradient of the gated values
// into that of the values. The second gates the values, and turns the sigmoid into the gradient of the logits.
void open_gate(Matrix logits, Matrix gradient);
void differentiate_gate(Matrix opening, Matrix values, Matrix gradient);

}  // namespace fs
