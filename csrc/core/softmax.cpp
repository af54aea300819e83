#include "softmax.h"

namespace fs {

namespace {

// What replaces a masked score. It is finite, so that a fully masked row averages v.
constexpr float kMasked = -1e30f;

constexpr Index kQueryBlock = 66;

void divide_rows(Matrix m, const float* inverse) {
  for (Index i = 0; i < m.rows; ++i) multiply(m[i], m.cols, inverse[i]);
}

}  // namespace

void expect_attention(const Variable& bias, Index heads, Index channels, Index queries, Index keys) {
  require(heads > 0 && channels % heads == 0, "the channels do not divide into that many heads");
  bias.expect_float32(heads, queries, keys, "the bias is not float32 [heads, queries, keys]");
}

SoftmaxRow::SoftmaxRow(const Task& task, Heads inputs, Index heads, float scale, const Tensor& bias, const Tensor& mask,
                       bool additive, Index row)
    : scratch_(task.scratch),
      in_(inputs),
      heads_(heads),
      width_(inputs.q.cols / heads),
      block_(std::max<Index>(1, std::min(kQueryBlock, inputs.q.rows))),
      scale_(scale),
      bias_(bias),
      mask_(scratch_.floats(in_.k.rows)),
      zeros_(scratch_.floats(in_.k.rows)),
      largest_(scratch_.floats(block_)),
      inverse_(scratch_.floats(block_)),
      scores_(scratch_.matrix(block_, in_.k.rows)),
      keys_(scratch_, width_, in_.k.rows) {
  for (Index key = 0; key < in_.k.rows; ++key) {
    mask_[key] = !mask ? 0 : additive ? mask.at(row, key) : mask.at(row, key) != 0 ? 0 : -kInfinity;
    zeros_[key] = 0;
  }
}

Matrix SoftmaxRow::weights(Index head, Index first, Index count) {
  const Matrix scores = scores_.slice(0, count), bias = bias_.matrix(head);
  const float scale = scale_, *mask = mask_;
  gemm(head_of(in_.q, head).slice(first, count), keys_, scores);
  for (Index i = 0; i < count; ++i) {
    float* row = scores[i];
    const float* offsets = bias ? bias[first + i] : zeros_;
    Vec most = splat(kMasked);
    each_vector(scores.cols, [&](auto v) {
      const Vec added = v.get(mask), sum = v.get(row) * scale + v.get(offsets) + added;
      const Vec score = added == -kInfinity ? splat(kMasked) : max(splat(kMasked), sum);
      v.set(row, score);
      most = max(most, v.pad(score, kMasked));
    });
    largest_[i] = max_of(most);
  }
  for (Index i = 0; i < count; ++i) {
    float* row = scores[i];
    const float most = largest_[i];
    Vec total{};
    each_vector(scores.cols, [&](auto v) {
      const Vec weight = v.pad(exp2((v.get(row) - most) * kLog2E), 0);
      v.set(row, weight);
      total += weight;
    });
    inverse_[i] = scores.cols ? 1.f / sum_of(total) : 0;
  }
  return scores;
}

Matrix SoftmaxRow::forward() {
  const Matrix out = scratch_.matrix(in_.q.rows, in_.q.cols);
  Packed values(scratch_, in_.v.rows, width_);
  for (Index head = 0; head < heads_; ++head) {
    keys_.pack(head_of(in_.k, head).t());
    values.pack(head_of(in_.v, head));
    for (Index first = 0; first < out.rows; first += block_) {
      const Matrix part = head_of(out, head).slice(first, std::min(block_, out.rows - first));
      gemm(weights(head, first, part.rows), values, part);
      divide_rows(part, inverse_);
    }
  }
  return out;
}

Heads SoftmaxRow::backward(Matrix d_out, Matrix out, Matrix d_bias, float* d_mask) {
  const Index queries = in_.q.rows, keys = in_.k.rows, channels = in_.q.cols;
  const Heads d{scratch_.matrix(queries, channels), scratch_.matrix(keys, channels), scratch_.matrix(keys, channels)};
  const Matrix all_d_scores = scratch_.matrix(block_, keys), all_d_sums = scratch_.matrix(block_, width_);
  Packed plain_keys(scratch_, keys, width_), values(scratch_, keys, width_), values_t(scratch_, width_, keys);
  Packed block(scratch_, block_, width_);

  for (Index head = 0; head < heads_; ++head) {
    keys_.pack(head_of(in_.k, head).t());
    plain_keys.pack(head_of(in_.k, head));
    values_t.pack(head_of(in_.v, head).t());
    if (out) values.pack(head_of(in_.v, head));
    const Matrix dk = head_of(d.k, head), dv = head_of(d.v, head);

    // The first block runs even with no queries, and so sets dk and dv.
    for (Index first = 0; first == 0 || first < queries; first += block_) {
      const Index count = std::min(block_, queries - first);
      const auto part = [&](Matrix all) { return head_of(all, head).slice(first, count); };
      const Matrix e = weights(head, first, count);
      if (out) {
        gemm(e, values, part(out));
        divide_rows(part(out), inverse_);
      }

      // The weights stay unnormalised, and the narrow gradient is divided in their place.
      const Matrix d_sums = all_d_sums.slice(0, count), d_scores = all_d_scores.slice(0, count), given = part(d_out);
      each_vector(d_sums, [&](Index i, auto v) { v.set(d_sums[i], v.get(given[i]) * inverse_[i]); });
      gemm(e.t(), block.pack(d_sums), dv, onto(dv, first > 0));
      gemm(d_sums, values_t, d_scores);
      for (Index i = 0; i < count; ++i) {
        float* row = d_scores[i];
        const float* weight = e[i];
        Vec total{};
        each_vector(keys, [&](auto v) { total += v.get(weight) * v.get(row); });
        const float mean = sum_of(total) * inverse_[i];
        // In a fully masked row every score was replaced, so none has a gradient.
        const float live = largest_[i] == kMasked ? 0 : 1, scale = scale_;
        float* bias_row = d_bias ? d_bias[head * queries + first + i] : nullptr;
        each_vector(keys, [&](auto v) {
          const Vec d_score = v.get(weight) * live * (v.get(row) - mean);
          v.set(row, d_score * scale);
          if (bias_row) v.set(bias_row, v.get(bias_row) + d_score);
          if (d_mask) v.set(d_mask, v.get(d_mask) + d_score);
        });
      }
      gemm(d_scores, plain_keys, part(d.q));
      gemm(d_scores.t(), block.pack(part(in_.q)), dk, onto(dk, first > 0));
    }
  }
  return d;
}

}  // namespace fs
