// What gated attention and global attention share: everything around the softmax, on one tile of tokens.
#pragma once

#include <cmath>

#include "../core/layers.h"
#include "../core/softmax.h"

namespace fs {

struct AttentionArguments {
  Call call;
  Variable x, mask, bias;
  Affine norm, query, key, value, gate, output;
  Variable out;
  Epilogue epilogue;
  Index heads;
  double eps;
};

// What lies between the projections and the output, [tokens, heads * width]. Without a gate, `gate` is false, and
// going forward so is `d_attended`.
struct Between {
  Matrix gate, attended, d_attended;

  Between slice(Range tokens) const { return {gate.slice(tokens), attended.slice(tokens), d_attended.slice(tokens)}; }
};

struct AttentionLayers {
  const AttentionArguments& a;
  const Index rows, n, width;
  Team team;
  const Norm norm;
  const Linear query, key, value, gate, output;
  const ScoreBias bias;
  Index head_width;
  float scale;

  AttentionLayers(const AttentionArguments& a, bool shared_keys)
      : a(a),
        rows(a.x.value.size[0]),
        n(a.x.value.size[1]),
        width(a.x.value.size[2]),
        team(a.call, n ? rows * (shared_keys ? 1 : a.heads) : 0, a.bias.grad),
        norm(team, a.norm, width, a.eps),
        query(team, a.query, width),
        key(team, a.key, width),
        value(team, a.value, width),
        gate(team, a.gate, width, Linear::kOptional),
        output(team, a.output, query.outputs(), Linear::kLast),
        bias(team, a.bias, a.heads, n, n) {
    require(a.heads > 0 && query.outputs() % a.heads == 0, "the channels do not divide into that many heads");
    require(!gate || gate.outputs() == query.outputs(), "a gate is not as wide as what it gates");
    head_width = query.outputs() / a.heads;
    scale = float(1 / std::sqrt(double(head_width)));
    const Index keys = shared_keys ? head_width : query.outputs();
    require(key.outputs() == keys && value.outputs() == keys, "the weights of k and v do not fit that of q");
    expect_mask(a.mask.value, rows, n);
    a.x.expect(rows, n, width, "the gradient is not the shape of the input");
    a.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
    a.epilogue.expect(a.x, a.out, team.backward());
  }

  Matrix matrix(Scratch& scratch, Index tokens, bool wanted = true) const {
    return wanted ? scratch.matrix(tokens, query.outputs()) : Matrix{};
  }

  // Fills `gate` and, in backward, `d_attended`.
  void start(const Left& y, Between b, Tile tile, const Task& task) const {
    if (gate) gate.forward(y, b.gate);
    if (!team.backward()) return;
    fill(b.d_attended, 0);
    output.input_gradient(a.epilogue.read_gradient(a.out, tile, task.scratch), b.d_attended, task);
    open_gate(b.gate, b.d_attended);
  }

  void finish_forward(Between b, Tile tile, const Task& task) const {
    apply_gate(b.gate, b.attended);
    a.epilogue.write_update(output.forward(Left(b.attended, task.scratch), task), a.out, tile);
  }

  // `dy` is the gradient of the normed input through q, k and v.
  void finish_backward(const Norm::Result& normed, const Right& y, Matrix dy, Between b, Tile tile,
                       const Task& task) const {
    differentiate_gate(b.gate, b.attended, b.d_attended);
    if (gate) gate.backward(y, b.gate, dy, task);
    const Matrix d_out = a.epilogue.read_gradient(a.out, tile, task.scratch);
    output.weight_gradient(Right(b.attended, task.scratch), d_out, task);
    norm.backward(normed, dy, task);
    a.epilogue.add_and_write(dy, a.x.grad, tile);
  }
};

}  // namespace fs
