// The pieces that the ops are made of, each forward and backward on one tile of tokens.
#pragma once

#include "team.h"

namespace fs {

struct Affine {
  Variable weight, bias;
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

  // Overwrites x.
  Result forward(Matrix x, const Task& task) const;

  // Turns the gradient of y into that of x.
  void backward(const Result& result, Matrix gradient, const Task& task) const;

 private:
  float *weight_, *bias_;
  float eps_;
  bool backward_;
  Sum weight_sum_, bias_sum_;
};

// y = x W^T + b, with W as nn.Linear holds it. It is false if W is absent.
class Linear {
 public:
  enum Use { kRequired, kOptional, kLast };  // Backward does not recompute an op's last layer.

  Linear(Team& team, const Affine& affine, Index inputs, Use use = kRequired);
  Linear(const Linear&) = delete;

  explicit operator bool() const { return present_; }
  Index outputs() const { return outputs_; }

  Matrix forward(Matrix x, const Task& task) const;

  // Adds the gradient of x to `dx`, which it first makes if that is false.
  void input_gradient(Matrix dy, Matrix& dx, const Task& task) const;
  void weight_gradient(Matrix x, Matrix dy, const Task& task) const;

  void backward(Matrix x, Matrix dy, Matrix& dx, const Task& task) const {
    weight_gradient(x, dy, task);
    input_gradient(dy, dx, task);
  }

 private:
  bool present_;
  Index inputs_, outputs_;
  const float* bias_;
  Packed transposed_, plain_;
  Sum weight_sum_, bias_sum_;
};

// values *= sigmoid(gate(y)), or nothing if there is no gate.
class Gate {
 public:
  Gate(Team& team, const Affine& affine, Index inputs, Index outputs);

  explicit operator bool() const { return bool(linear_); }

  void forward(Matrix y, Matrix values, const Task& task) const;

  // The sigmoid, which backward needs twice.
  Matrix opening(Matrix y, const Task& task) const;

  // Turns the gradient of the gated values into that of the values.
  static void pass_gradient(Matrix opening, Matrix gradient);

  // Given that gradient, finishes: gates `values`, overwrites `opening`, and adds to the gradient of y.
  void backward(Matrix y, Matrix opening, Matrix values, Matrix gradient, Matrix& dy, const Task& task) const;

 private:
  Linear linear_;
};

}  // namespace fs
