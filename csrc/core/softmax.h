// softmax(scale q k^T + bias) v for the heads of one row, a block of queries at a time. Scores never leave the cache.
#pragma once

#include "team.h"

namespace fs {

// Queries, keys and values with their heads side by side: [count, heads * width].
struct Heads {
  Matrix q, k, v;
};

class SoftmaxRow {
 public:
  // `mask` is [rows, keys]: either 0 where a key is hidden, or, if `additive`, a term of the scores. `bias` is
  // [heads, queries, keys]. Both may be absent.
  SoftmaxRow(const Task& task, Heads inputs, Index heads, float scale, const Tensor& bias, const Tensor& mask,
             bool additive, Index row);

  Matrix forward();

  // The gradients of the inputs. It also fills `out` and adds to `d_bias` and `d_mask`, where they are not false.
  Heads backward(Matrix d_out, Matrix out, Matrix d_bias = {}, float* d_mask = nullptr);

 private:
  Matrix head_of(Matrix all, Index head) const { return all.columns(head * width_, width_); }

  // exp(score - the largest in its row) for some queries of one head. It sets largest_ and inverse_.
  Matrix weights(Index head, Index first, Index count);

  Scratch& scratch_;
  const Heads in_;
  const Index heads_, width_, block_;
  const float scale_;
  const Tensor& bias_;
  float *mask_, *zeros_, *largest_, *inverse_;
  Matrix scores_;
  Packed keys_;
};

// Throws unless the bias fits, and the channels divide into heads.
void expect_attention(const Variable& bias, Index heads, Index channels, Index queries, Index keys);

}  // namespace fs
