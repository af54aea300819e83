// norm -> q, k, v, gate -> softmax -> gate -> projection, one row to a task: self-attention, and the extra MSA's
// global attention, in which the row's mean asks one query per head and all heads share their keys and values.
#include <cmath>

#include "../core/entry.h"
#include "../core/layers.h"
#include "../core/softmax.h"

namespace fs {
namespace {

struct Arguments {
  Call call;
  Variable x, mask, bias;
  Affine norm, query, key, value, gate, output;
  Variable out;
  Epilogue epilogue;
  Index heads;
  double eps;
};

// What the two kinds share: everything around the softmax.
struct Layers {
  const Arguments& a;
  const Index rows, n, width;
  Team team;
  const Norm norm;
  const Linear query, key, value;
  const Gate gate;
  const Linear output;
  Index head_width;
  float scale;

  Layers(const Arguments& a, bool shared_keys)
      : a(a),
        rows(a.x.value.size[0]),
        n(a.x.value.size[1]),
        width(a.x.value.size[2]),
        team(a.call, n ? rows : 0, a.bias.grad),
        norm(team, a.norm, width, a.eps),
        query(team, a.query, width),
        key(team, a.key, width),
        value(team, a.value, width),
        gate(team, a.gate, width, query.outputs()),
        output(team, a.output, query.outputs(), Linear::kLast) {
    expect_attention(a.bias, a.heads, query.outputs(), n, n);
    head_width = query.outputs() / a.heads;
    scale = float(1 / std::sqrt(double(head_width)));
    const Index keys = shared_keys ? head_width : query.outputs();
    require(key.outputs() == keys && value.outputs() == keys, "the weights of k and v do not fit that of q");
    expect_mask(a.mask.value, rows, n);
    a.x.expect(rows, n, width, "the gradient is not the shape of the input");
    a.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
    a.epilogue.expect(a.x, a.out, team.backward());
  }

  void finish(Matrix y, Matrix attended, const Task& task) const {
    gate.forward(y, attended, task);
    a.epilogue.write_update(output.forward(attended, task), a.out, whole_row(task.index, n));
  }

  // `attend(d_attended, attended)` recomputes the attention and gives the gradient of the normed input through it.
  template <class Attend>
  void backward(const Norm::Result& normed, const Task& task, Attend attend) const {
    const Tile tile = whole_row(task.index, n);
    const Matrix d_out = a.epilogue.read_gradient(a.out, tile, task.scratch), opening = gate.opening(normed.y, task);
    const Matrix attended = task.scratch.matrix(n, query.outputs());
    Matrix d_attended;
    output.input_gradient(d_out, d_attended, task);
    Gate::pass_gradient(opening, d_attended);
    Matrix dy = attend(d_attended, attended);
    gate.backward(normed.y, opening, attended, d_attended, dy, task);
    output.weight_gradient(attended, d_out, task);
    norm.backward(normed, dy, task);
    a.epilogue.add_and_write(dy, a.x.grad, tile);
  }
};

void gated_attention(const Arguments& a) {
  Layers l(a, false);
  const Sum d_bias = l.team.sum(a.bias.grad);
  l.team.run([&](const Task& task) {
    const Norm::Result normed = l.norm.forward(read_tokens(a.x.value, whole_row(task.index, l.n), task.scratch), task);
    const Matrix y = normed.y;
    const Heads inputs{l.query.forward(y, task), l.key.forward(y, task), l.value.forward(y, task)};
    SoftmaxRow softmax(task, inputs, a.heads, l.scale, a.bias.value, a.mask.value, false, task.index);
    if (!l.team.backward()) return l.finish(y, softmax.forward(), task);
    l.backward(normed, task, [&](Matrix d_attended, Matrix attended) {
      const Heads d = softmax.backward(d_attended, attended, d_bias.of(task));
      Matrix dy;
      l.query.backward(y, d.q, dy, task);
      l.key.backward(y, d.k, dy, task);
      l.value.backward(y, d.v, dy, task);
      return dy;
    });
  });
}

void global_attention(const Arguments& a) {
  require(!a.bias.value, "global attention takes no bias");
  Layers l(a, true);
  const Index channels = l.query.outputs();
  const auto by_head = [&](Matrix row) { return Matrix{row.data, a.heads, l.head_width, l.head_width}; };
  const auto join = [&](Matrix heads, float* row) {
    for (Index head = 0; head < a.heads; ++head) copy(heads[head], l.head_width, row + head * l.head_width);
  };
  const auto spread = [&](Matrix heads, Matrix tokens) {
    join(heads, tokens[0]);
    for (Index i = 1; i < l.n; ++i) copy(tokens[0], channels, tokens[i]);
    return tokens;
  };

  l.team.run([&](const Task& task) {
    const auto zeros = [&](Index cols) {
      const Matrix row = task.scratch.matrix(1, cols);
      std::fill_n(row.data, cols, 0.f);
      return row;
    };
    const Norm::Result normed = l.norm.forward(read_tokens(a.x.value, whole_row(task.index, l.n), task.scratch), task);
    const Matrix y = normed.y, mean = zeros(l.width);
    float *shares = task.scratch.floats(l.n), count = 0;
    for (Index i = 0; i < l.n; ++i) count += shares[i] = a.mask.value ? a.mask.value.at(task.index, i) : 1;
    multiply(shares, l.n, 1 / (count + 1e-10f));
    each_vector(y, [&](Index i, auto v) { v.set(mean[0], v.get(mean[0]) + v.get(y[i]) * shares[i]); });

    const Heads inputs{by_head(l.query.forward(mean, task)), l.key.forward(y, task), l.value.forward(y, task)};
    SoftmaxRow softmax(task, inputs, 1, l.scale, a.bias.value, a.mask.value, false, task.index);
    if (!l.team.backward()) return l.finish(y, spread(softmax.forward(), task.scratch.matrix(l.n, channels)), task);
    l.backward(normed, task, [&](Matrix d_attended, Matrix attended) {
      const Matrix d_heads = zeros(channels), heads = by_head(zeros(channels)), dq = zeros(channels);
      for (Index i = 0; i < l.n; ++i) add(d_attended[i], channels, d_heads[0]);
      const Heads d = softmax.backward(by_head(d_heads), heads);
      spread(heads, attended);
      join(d.q, dq[0]);
      Matrix d_mean, dy;
      l.query.backward(mean, dq, d_mean, task);
      l.key.backward(y, d.k, dy, task);
      l.value.backward(y, d.v, dy, task);
      each_vector(dy, [&](Index i, auto v) { v.set(dy[i], v.get(dy[i]) + v.get(d_mean[0]) * shares[i]); });
      return dy;
    });
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(gated_attention)
FS_KERNEL(global_attention)
