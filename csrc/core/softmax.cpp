#include "softmax.h"

#include <vector>

#include "../gemm/computed.h"

namespace fs {

namespace {

// What replaces a masked score. It is finite, so that a fully masked row averages v.
constexpr float kMasked = -1e30f;

// Going forward, so many keys go through the softmax at a time. Their scores, and their bias and the next, stay in L2.
constexpr Index kKeyBlock = 256;

FS_INLINE Vec finite(Vec score) { return -max(splat(kMasked), -max(splat(kMasked), score)); }

// Calls body(count of vectors as a constant, first column) over the columns of some scores. Several vectors go down
// the keys together, so that no running sum waits on itself.
template <class Body>
FS_INLINE void each_strip(Index cols, Body body) {
  Index at = 0;
  for (; at + 4 * kLanes <= cols; at += 4 * kLanes) body(std::integral_constant<int, 4>(), at);
  for (; at < cols; at += kLanes) body(std::integral_constant<int, 1>(), at);
}

#define FS_EACH_OF(vectors, v) _Pragma("GCC unroll 4") for (int v = 0; v < decltype(vectors)::value; ++v)

}  // namespace

ScoreBias::ScoreBias(Team& team, const Variable& bias, Index heads, Index queries, Index keys)
    : grad_(bias.grad), heads_(heads), queries_(queries), keys_(keys), blocks_(ceil_div(queries, kQueryBlock)) {
  for (const Tensor* t : {&bias.value, &bias.grad}) {
    t->expect_shape(heads, queries, keys, "the bias is not [heads, queries, keys]");
    require(!*t || t->is_matrices(), "the bias is contiguous along neither queries nor keys");
  }
  if (!bias.value) return;
  const Index rows = heads * blocks_ * keys;
  values_ = {team.shared().floats(rows * kQueryBlock), rows, kQueryBlock, kQueryBlock};
  if (grad_) sum_ = team.sum(rows, kQueryBlock);
  for (Index i = 0; i < heads * blocks_; ++i) {
    team.prepare([this, &from = bias.value, head = i / blocks_, block = i % blocks_] {
      const Range some = queries_of(block);
      const Matrix to = values(head, block);
      if (some.count < kQueryBlock) fill(to, 0);
      from.read_block(head, some, {0, keys_}, to.columns({0, some.count}), true);
      each_vector(to, [&](Index key, auto v) { v.set(to[key], finite(v.get(to[key]) * kLog2E)); });
    });
  }
}

Range ScoreBias::queries_of(Index block) const {
  return {block * kQueryBlock, std::min(kQueryBlock, queries_ - block * kQueryBlock)};
}

void ScoreBias::write_gradient(Team& team) const {
  if (!sum_) return;
  team.each(heads_ * blocks_, [&](const Task& task) {
    const Index head = task.index / blocks_, block = task.index % blocks_;
    const Range some = queries_of(block);
    grad_.write_block(head, some, {0, keys_}, sum_.copies.slice(rows_of(head, block)).columns({0, some.count}).t());
  });
}

Softmax::Softmax(const Task& task, Head inputs, float scale, const ScoreBias& bias, Index head, KeyMask mask)
    : task_(task),
      in_(inputs),
      scale_(scale),
      bias_(bias),
      head_(head),
      narrow_(task.scratch.matrix(in_.q.cols, kQueryBlock)),
      sums_(task.scratch.matrix(in_.v.cols, kQueryBlock)),
      offsets_(task.scratch.floats(in_.k.rows)) {
  bool any = false;
  for (Index key = 0; mask.mask && key < in_.k.rows; ++key) {
    const float entry = mask.mask.at(mask.row, key);
    offsets_[key] = mask.additive ? entry * kLog2E : entry != 0 ? 0 : -kInfinity;
    any |= offsets_[key] != 0;
  }
  if (!any) offsets_ = nullptr;
}

Matrix Softmax::turned(Matrix m, float factor) {
  const Matrix to = narrow_.columns({0, round_up(m.rows, kLanes)});
  if (m.rows < to.cols) fill(to, 0);
  copy(m.t(), to);
  if (factor != 1) each_vector(to, [&](Index i, auto v) { v.set(to[i], v.get(to[i]) * factor); });
  return to;
}

Softmax::Keys Softmax::packed(Range keys, bool with_values) {
  Keys made{keys, Left(task_.scratch, keys.count, in_.k.cols), Left(task_.scratch, in_.v.cols, keys.count)};
  made.k.pack(View(in_.k.slice(keys)));
  if (with_values) made.v_t.pack(in_.v.slice(keys).t());
  return made;
}

Matrix Softmax::scores(const Keys& keys, Matrix q, Index block, Matrix room) {
  const Matrix scores = room.slice({0, keys.range.count}).columns({0, q.cols});
  gemm(keys.k, q, scores, onto(bias_.values(head_, block).slice(keys.range)));
  for (Index key = 0; offsets_ && key < scores.rows; ++key) {
    const float offset = offsets_[keys.range.first + key];
    if (offset == -kInfinity) {
      fill(scores.slice({key, 1}), kMasked);
    } else if (offset != 0) {
      each_vector(scores.cols, [&](auto v) { v.set(scores[key], finite(v.get(scores[key]) + offset)); });
    }
  }
  return scores;
}

template <bool Backward, class Weights>
FS_NOINLINE void Softmax::exponentiate(Matrix scores, bool is_first, Weights& weights, Matrix d_weights,
                                       const float* ahead) {
  each_strip(scores.cols, [&](auto vectors, Index at) {
    constexpr int kVectors = decltype(vectors)::value;
    Vec most[kVectors], total[kVectors] = {}, along[kVectors] = {};
    FS_EACH_OF(vectors, v) most[v] = is_first ? splat(kMasked) : load(largest_ + at + v * kLanes);
    for (Index key = 0; key < scores.rows; ++key)
      FS_EACH_OF(vectors, v) most[v] = max(most[v], load(scores[key] + at + v * kLanes));
    FS_EACH_OF(vectors, v) {
      const Index col = at + v * kLanes;
      if (!is_first) {
        store(fading_ + col, exp2(load(largest_ + col) - most[v]));
        total[v] = load(total_ + col) * load(fading_ + col);
      }
      store(largest_ + col, most[v]);
    }
    // Keys are summed in runs, which loses less to rounding.
    for (Index first = 0; first < scores.rows; first += 64) {
      Vec run[kVectors] = {};
      const auto weight_of = [&](Index key, int v) __attribute__((always_inline)) {
        const Index col = at + v * kLanes;
        // With 16 registers there is no room for `most`.
        const Vec weight = exp2(load(scores[key] + col) - (kLanes == 16 ? most[v] : load(largest_ + col)));
        run[v] += weight;
        if (v * kLanes % 16 == 0) __builtin_prefetch(ahead + key * kQueryBlock + col, 0, 2);
        if (Backward) along[v] += weight * load(d_weights[key] + col);
        if (Backward && !kComputedInPlace) store(scores[key] + col, weight);
        return weight;
      };
      weights.template fill<kVectors>({first, std::min<Index>(64, scores.rows - first)}, at, weight_of);
      FS_EACH_OF(vectors, v) total[v] += run[v];
    }
    FS_EACH_OF(vectors, v) {
      const Vec inverse = scores.rows ? 1.f / total[v] : Vec{};
      store(total_ + at + v * kLanes, total[v]);
      store(inverse_ + at + v * kLanes, inverse);
      store(mean_ + at + v * kLanes, along[v] * inverse);
    }
  });
}

void Softmax::add_values(const Keys& keys, const Right& weights, Index cols) {
  const Matrix sums = sums_.columns({0, cols});
  if (keys.range.first) each_vector(sums, [&](Index i, auto v) { v.set(sums[i], v.get(sums[i]) * v.get(fading_)); });
  gemm(keys.v_t, weights, sums, onto(sums, keys.range.first > 0));
}

void Softmax::write_output(Matrix out) {
  const Matrix sums = sums_.columns({0, round_up(out.rows, kLanes)});
  each_vector(sums, [&](Index i, auto v) { v.set(sums[i], v.get(sums[i]) * v.get(inverse_)); });
  copy(sums.columns({0, out.rows}).t(), out);
}

void Softmax::forward(Matrix out) {
  const Split parts = Split::at_most(in_.k.rows, kKeyBlock, 32);
  std::vector<Keys> all;
  for (Index i = 0; i < parts.parts; ++i) all.push_back(packed(parts[i], true));
  const Matrix room = task_.scratch.matrix(std::min(kKeyBlock, in_.k.rows), std::min(kQueryBlock, out.rows));
  for (Index first = 0; first < out.rows; first += kQueryBlock) {
    const Range queries{first, std::min(kQueryBlock, out.rows - first)};
    const Matrix q = turned(in_.q.slice(queries), scale_ * kLog2E), bias = bias_.values(head_, first / kQueryBlock);
    for (const Keys& keys : all) {
      const Matrix e = scores(keys, q, first / kQueryBlock, room);
      Scratch scratch;
      Computed<false> weights(e, scratch);
      // A long chain's bias is larger than L2. What comes next of it lies straight after.
      exponentiate<false>(e, !keys.range.first, weights, {}, bias ? bias[keys.range.end()] : e.data);
      add_values(keys, weights.right(), e.cols);
    }
    write_output(out.slice(queries));
  }
}

void Softmax::backward(Matrix d_out, Matrix out, float* d_mask) {
  const Index keys = in_.k.rows, width = in_.k.cols;
  Scratch& lasting = task_.scratch;
  const Keys all = packed({0, keys}, bool(out));
  Left keys_t(lasting, width, keys), values(lasting, keys, width);
  keys_t.pack(in_.k.t());
  values.pack(View(in_.v));
  const Matrix room = lasting.matrix(keys, std::min(kQueryBlock, in_.q.rows));
  const Matrix all_d_scores = lasting.matrix(keys, room.cols), all_scaled = lasting.matrix(kQueryBlock, width);
  const Matrix dk = lasting.matrix(keys, width), dv = lasting.matrix(keys, width);

  // The first block runs even with no queries, and so sets dk and dv.
  for (Index first = 0; first == 0 || first < in_.q.rows; first += kQueryBlock) {
    const Range queries{first, std::min(kQueryBlock, in_.q.rows - first)};
    const Matrix q = in_.q.slice(queries), given = d_out.slice(queries);
    const Matrix e = scores(all, turned(q, scale_ * kLog2E), first / kQueryBlock, room);
    const Matrix d_scores = all_d_scores.columns({0, e.cols});
    const Matrix bias = bias_.values(head_, first / kQueryBlock);
    const Matrix d_bias = q.rows ? bias_.gradient(head_, first / kQueryBlock, task_) : Matrix{};
    gemm(values, turned(given, 1), d_scores);
    {
      Scratch scratch;
      Computed<true> weights(e, scratch);
      exponentiate<true>(e, true, weights, d_scores, d_bias ? d_bias.data : e.data);
      if (out) add_values(all, weights.right(), e.cols), write_output(out.slice(queries));

      // The weights stay unnormalised, and the narrow gradient is divided in their place.
      const Matrix scaled = all_scaled.slice({0, q.rows});
      each_vector(scaled, [&](Index i, auto v) { v.set(scaled[i], v.get(given[i]) * inverse_[i]); });
      gemm(weights.left(q.rows), Right(scaled, scratch), dv, onto(dv, first > 0));
    }

    Scratch scratch;
    Computed<true> gradient(d_scores, scratch);
    const float* ahead = bias ? bias[keys] : e.data;  // The next block's. The pass before fetched d_bias.
    each_strip(e.cols, [&, e, d_scores, d_bias, ahead](auto vectors, Index at) {
      constexpr int kVectors = decltype(vectors)::value;
      Vec mean[kVectors], factor[kVectors];
      FS_EACH_OF(vectors, v) {
        const Index col = at + v * kLanes;
        // In a fully masked row every score was replaced, so none has a gradient.
        mean[v] = load(mean_ + col), factor[v] = load(largest_ + col) <= kMasked ? Vec{} : load(inverse_ + col);
      }
      gradient.template fill<kVectors>({0, keys}, at, [&](Index key, int v) __attribute__((always_inline)) {
        const Index col = at + v * kLanes;
        const Vec d_score = load(e[key] + col) * factor[v] * (load(d_scores[key] + col) - mean[v]);
        if (v * kLanes % 16 == 0) __builtin_prefetch(ahead + key * kQueryBlock + col, 0, 2);
        if (d_bias) store(d_bias[key] + col, load(d_bias[key] + col) + d_score);
        if (d_mask && !kComputedInPlace) store(d_scores[key] + col, d_score);
        return d_score;
      });
    });
    for (Index key = 0; d_mask && key < keys; ++key) {
      Vec total{};
      each_vector(q.rows, [&](auto v) { total += v.get(d_scores[key]); });
      d_mask[key] += sum_of(total);
    }

    gemm(gradient.left(q.rows), Right(q, scratch), dk, onto(dk, first > 0));
    const Matrix dq = narrow_.columns({0, e.cols});
    gemm(keys_t, gradient.right(), dq);
    each_vector(dq, [&](Index i, auto v) { v.set(dq[i], v.get(dq[i]) * scale_); });
    copy(dq.columns({0, q.rows}).t(), q);
  }
  each_vector(dk, [&](Index i, auto v) { v.set(in_.k[i], v.get(dk[i]) * scale_); });
  copy(dv, in_.v);
}

}  // namespace fs
