// norm -> linear -> ReLU or SwiGLU -> linear, a tile of tokens at a time.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs {
namespace {

struct Arguments {
  Call call;
  Variable x;
  Affine norm, expand, swish, contract;  // With `swish` it is SwiGLU.
  Variable out;
  Epilogue epilogue;
  double eps;
};

void transition(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Tiling tiles(a.x.value);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps);
  const Linear expand(team, a.expand, width), swish(team, a.swish, width, Linear::kOptional);
  const Linear contract(team, a.contract, expand.outputs(), Linear::kLast);
  require(!swish || swish.outputs() == expand.outputs(), "the two halves of SwiGLU differ in width");
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.out.expect(rows, n, contract.outputs(), "the output has the wrong shape");
  a.epilogue.expect(a.x, a.out, team.backward());

  team.run([&](const Task& task) {
    const Tile tile = tiles[task.index];
    const Norm::Result normed = norm.forward(read_tokens(a.x.value, tile, task.scratch), task);
    const Matrix linear = expand.forward(normed.y, task), logits = swish ? swish.forward(normed.y, task) : Matrix{};
    const Matrix hidden = swish && team.backward() ? task.scratch.matrix(linear.rows, linear.cols) : linear;
    if (swish) {
      each_vector(hidden, [&](Index i, auto v) {
        v.set(hidden[i], v.get(linear[i]) * v.get(logits[i]) * sigmoid(v.get(logits[i])));
      });
    } else {
      each_vector(hidden, [&](Index i, auto v) { v.set(hidden[i], max(Vec{}, v.get(hidden[i]))); });
    }
    if (!team.backward()) return a.epilogue.write_update(contract.forward(hidden, task), a.out, tile);

    Matrix d_hidden, dy;
    contract.backward(hidden, a.epilogue.read_gradient(a.out, tile, task.scratch), d_hidden, task);
    if (swish) {
      each_vector(hidden, [&](Index i, auto v) {
        const Vec logit = v.get(logits[i]), open = sigmoid(logit), passed = v.get(d_hidden[i]) * open;
        v.set(logits[i], passed * v.get(linear[i]) * (1.f + logit * (1.f - open)));
        v.set(d_hidden[i], passed * logit);
      });
      swish.backward(normed.y, logits, dy, task);
    } else {
      each_vector(hidden, [&](Index i, auto v) {
        v.set(d_hidden[i], v.get(hidden[i]) > 0 ? v.get(d_hidden[i]) : Vec{});
      });
    }
    expand.backward(normed.y, d_hidden, dy, task);
    norm.backward(normed, dy, task);
    a.epilogue.add_and_write(dy, a.x.grad, tile);
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(transition)
