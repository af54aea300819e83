// norm -> one or two projections, each perhaps gated -> mask, written channel-major. This is all of the pair bias and
// of the outer product's operands, and the first step of triangle multiplication.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs::project {

struct SideArguments {
  Affine projection, gate;
  Variable out;  // [channels, rows, n]. Behind a gate, backward reads its value too.
};

struct Arguments {
  Call call;
  Variable x, mask;
  Affine norm;
  SideArguments first, second;
  Tensor addend;  // Goes onto the input's gradient.
  double eps;
};

// All of its matrices are [channels, tokens].
struct Side {
  const Linear projection, gate;
  const Variable& out;

  Side(Team& team, const SideArguments& side, const Tensor& x, int use)
      : projection(team, side.projection, x.size[2], use | Linear::kLast | Linear::kChannelMajor),
        gate(team, side.gate, x.size[2], Linear::kOptional | Linear::kChannelMajor),
        out(side.out) {
    require(!gate || gate.outputs() == projection.outputs(), "a gate is not as wide as what it gates");
    require(!projection || ((out.grad || !team.backward()) && (out.value || (team.backward() && !gate))),
            "an output is missing");
    out.expect(projection.outputs(), x.size[0], x.size[1], "an output is not [channels, rows, n]");
  }

  void forward(const Right& y_t, const float* mask, Tile tile, const Task& task) const {
    const Matrix values = projection.forward(y_t, tile.count, task);
    const Matrix logits = gate ? gate.forward(y_t, tile.count, task) : Matrix{};
    for (Index c = 0; c < values.rows; ++c) {
      const float bias = projection.bias(c), gate_bias = gate.bias(c);
      each_vector(tile.count, [&](auto v) {
        const Vec value = (v.get(values[c]) + bias) * v.get(mask);
        v.set(values[c], logits ? value * sigmoid(v.get(logits[c]) + gate_bias) : value);
      });
    }
    write_channels(values, out.value, tile);
  }

  void backward(const Right& y, const Right& y_t, const float* mask, Tile tile, Matrix& dy, const Task& task) const {
    const Matrix gradient = read_channels(out.grad, tile, task.scratch);
    if (gate) {
      const Matrix logits = gate.forward(y_t, tile.count, task), gated = read_channels(out.value, tile, task.scratch);
      for (Index c = 0; c < logits.rows; ++c) {
        const float bias = gate.bias(c);
        each_vector(tile.count, [&](auto v) {
          const Vec open = sigmoid(v.get(logits[c]) + bias), d = v.get(gradient[c]);
          v.set(logits[c], d * v.get(gated[c]) * (1.f - open));
          v.set(gradient[c], d * v.get(mask) * open);
        });
      }
      gate.backward(y, logits.t(), dy, task);
    } else {
      each_vector(gradient, [&](Index c, auto v) { v.set(gradient[c], v.get(gradient[c]) * v.get(mask)); });
    }
    projection.backward(y, gradient.t(), dy, task);
  }
};

void run(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Tiling tiles(a.x.value, a.call.threads);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps);
  const Side first(team, a.first, a.x.value, Linear::kPlain), second(team, a.second, a.x.value, Linear::kOptional);
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.addend.expect(rows, n, width, "the earlier gradient is not the shape of the input");
  expect_mask(a.mask.value, rows, n);

  team.run(tiles.count(), [&](const Task& task) {
    const Tile tile = tiles[task.index];
    const Norm::Result normed = norm.forward(a.x.value, tile, task);
    const float* mask = read_mask(a.mask.value, tile, task.scratch);
    const Right y_t = !team.backward() || first.gate || second.gate ? Right(normed.y.t(), task.scratch) : Right();
    if (!team.backward()) {
      first.forward(y_t, mask, tile, task);
      if (second.projection) second.forward(y_t, mask, tile, task);
      return;
    }
    const Right y(normed.y, task.scratch);
    Matrix dy;
    first.backward(y, y_t, mask, tile, dy, task);
    if (second.projection) second.backward(y, y_t, mask, tile, dy, task);
    norm.backward(normed, dy, task);
    Epilogue{{}, a.addend}.add_and_write(dy, a.x.grad, tile);
  });
}

}  // namespace fs::project

FS_KERNEL(project)
