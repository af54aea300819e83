// softmax(scale q k^T + bias) v for one head, a block of queries at a time. Scores never leave the cache.
//
// Scores are held transposed, a key to a row and a query to a lane. So softmax needs no sum across lanes, a mask costs
// nothing for the keys that it lets through, and heads of any width fill the vectors.
#pragma once

#include "team.h"

namespace fs {

constexpr Index kQueryBlock = 64;

// The bias [heads, queries, keys] and its gradient, laid out as the scores are. The bias may be absent.
class ScoreBias {
 public:
  ScoreBias(Team& team, const Variable& bias, Index heads, Index queries, Index keys);

  // Each is [keys, kQueryBlock], or false.
  Matrix values(Index head, Index block) const { return values_.slice(rows_of(head, block)); }
  Matrix gradient(Index head, Index block, const Task& task) const { return sum_.of(task).slice(rows_of(head, block)); }

  // After the team has finished.
  void write_gradient(Team& team) const;

 private:
  Range rows_of(Index head, Index block) const { return {(head * blocks_ + block) * keys_, keys_}; }
  Range queries_of(Index block) const;

  const Tensor& grad_;
  const Index heads_, queries_, keys_, blocks_;
  Matrix values_;
  Sum sum_;
};

// One row of a mask [rows, keys]: either 0 where a key is hidden, or, if `additive`, a term of the scores.
struct KeyMask {
  const Tensor& mask;
  bool additive;
  Index row;
};

// [count, width] each.
struct Head {
  Matrix q, k, v;
};

// It uses the task's scratch, and may be run once.
class Softmax {
 public:
  Softmax(const Task& task, Head inputs, float scale, const ScoreBias& bias, Index head, KeyMask mask);

  // `out` may be q.
  void forward(Matrix out);

  // Turns q, k and v into their gradients. It also fills `out` and adds to `d_mask`, where they are not false.
  void backward(Matrix d_out, Matrix out, float* d_mask = nullptr);

 private:
  // Some of the keys, as products take them.
  struct Keys {
    Range range;
    Left k, v_t;
  };
  Keys packed(Range keys, bool with_values);

  // In base 2 and masked, as [keys, queries padded to whole vectors]. `q` is a block of queries, scaled and turned.
  Matrix scores(const Keys& keys, Matrix q, Index block, Matrix room);

  // Fills `weights` with 2^(score - the largest so far for that query), and brings largest_ and inverse_ up to date.
  // fading_ is what the weights of earlier keys must be multiplied by. Backward takes all keys at once, sets mean_,
  // the mean of `d_weights` under the softmax, and leaves the weights in `scores`. `ahead` is fetched meanwhile.
  template <bool Backward, class Weights>
  void exponentiate(Matrix scores, bool is_first, Weights& weights, Matrix d_weights, const float* ahead);

  void add_values(const Keys& keys, const Right& weights, Index cols);
  void write_output(Matrix out);

  // The transpose of some rows of m, times `factor`, with zeros up to whole vectors.
  Matrix turned(Matrix m, float factor);

  const Task& task_;
  const Head in_;
  const float scale_;
  const ScoreBias& bias_;
  const Index head_;
  Matrix narrow_, sums_;
  float* offsets_;  // Of each key, in base 2. Null if all are 0.
  alignas(64) float largest_[kQueryBlock], total_[kQueryBlock], inverse_[kQueryBlock];
  alignas(64) float fading_[kQueryBlock], mean_[kQueryBlock];
};

}  // namespace fs
