// norm -> linear -> ReLU or SwiGLU -> linear, a tile of tokens at a time.
#include <deque>

#include "../core/entry.h"
#include "../core/layers.h"

namespace fs::transition {

constexpr Index kHidden = 256;  // So much of the hidden layer at a time stays in L2.

struct Arguments {
  Call call;
  Variable x;
  Affine norm, expand, swish, contract;  // With `swish` it is SwiGLU.
  Variable out;
  Epilogue epilogue;
  double eps;
};

// Some of the hidden units.
struct Units {
  const Linear expand, swish, contract;

  Units(Team& team, const Arguments& a, Range part)
      : expand(team, a.expand.outputs(part), a.x.value.size[2]),
        swish(team, a.swish.outputs(part), a.x.value.size[2], Linear::kOptional),
        contract(team, a.contract.inputs(part), part.count, Linear::kLast) {}

  // `hidden` may be `linear`.
  void activate(Matrix linear, Matrix logits, Matrix hidden) const {
    if (!swish) return each_vector(hidden, [&](Index i, auto v) { v.set(hidden[i], max(Vec{}, v.get(linear[i]))); });
    each_vector(hidden, [&](Index i, auto v) {
      v.set(hidden[i], v.get(linear[i]) * v.get(logits[i]) * sigmoid(v.get(logits[i])));
    });
  }

  void forward(const Left& y, Matrix update, bool started, const Task& task) const {
    const Matrix hidden = expand.forward(y, task);
    activate(hidden, swish ? swish.forward(y, task) : Matrix{}, hidden);
    contract.forward(Left(hidden, task.scratch), update, started);
  }

  void backward(const Left& y, const Right& same_y, Matrix d_out, Matrix dy, const Task& task) const {
    const Matrix linear = expand.forward(y, task), logits = swish ? swish.forward(y, task) : Matrix{};
    const Matrix hidden = swish ? task.scratch.matrix(linear.rows, linear.cols) : linear;
    activate(linear, logits, hidden);
    Matrix d_hidden;
    contract.backward(Right(hidden, task.scratch), d_out, d_hidden, task);
    if (swish) {
      each_vector(hidden, [&](Index i, auto v) {
        const Vec logit = v.get(logits[i]), open = sigmoid(logit), passed = v.get(d_hidden[i]) * open;
        v.set(logits[i], passed * v.get(linear[i]) * (1.f + logit * (1.f - open)));
        v.set(d_hidden[i], passed * logit);
      });
      swish.backward(same_y, logits, dy, task);
    } else {
      each_vector(hidden, [&](Index i, auto v) {
        v.set(d_hidden[i], v.get(hidden[i]) > 0 ? v.get(d_hidden[i]) : Vec{});
      });
    }
    expand.backward(same_y, d_hidden, dy, task);
  }
};

void run(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Index hidden = a.expand.weight.value.size[1], outputs = a.contract.weight.value.size[1];
  a.expand.expect_linear(hidden, width);
  a.swish.expect_linear(hidden, width);
  a.contract.expect_linear(outputs, hidden);
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.out.expect(rows, n, outputs, "the output has the wrong shape");
  a.epilogue.expect(a.x, a.out, a.call.backward);

  const Tiling tiles(a.x.value, a.call.threads);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps);
  const Split parts = Split::at_most(hidden, kHidden, 64);
  std::deque<Units> units;
  for (Index i = 0; i < parts.parts; ++i) units.emplace_back(team, a, parts[i]);

  team.run(tiles.count(), [&](const Task& task) {
    const Tile tile = tiles[task.index];
    const Norm::Result normed = norm.forward(a.x.value, tile, task);
    const Left y(normed.y, task.scratch);
    if (!team.backward()) {
      const Matrix update = task.scratch.matrix(tile.count, outputs);
      Crew(task).each(parts.parts, [&](const Task& part) {
        units[part.index].forward(y, update, part.index > 0, part);
      });
      return a.epilogue.write_update(update, a.out, tile);
    }
    const Right same_y(normed.y, task.scratch);
    const Matrix d_out = a.epilogue.read_gradient(a.out, tile, task.scratch);
    const Matrix dy = task.scratch.matrix(tile.count, normed.y.cols);
    fill(dy, 0);
    Crew(task).each(parts.parts, [&](const Task& part) { units[part.index].backward(y, same_y, d_out, dy, part); });
    norm.backward(normed, dy, task);
    a.epilogue.add_and_write(dy, a.x.grad, tile);
  });
}

}  // namespace fs::transition

FS_KERNEL(transition)
