// norm -> one or two projections, each perhaps gated -> mask, written channel-major. This is all of the pair bias and
// of the outer product's operands, and the first step of triangle multiplication.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs {
namespace {

struct SideArguments {
  Affine projection, gate;
  Variable out;  // [channels, rows, n]
};

struct Arguments {
  Call call;
  Variable x, mask;
  Affine norm;
  SideArguments first, second;
  Tensor addend;  // Goes onto the input's gradient.
  double eps;
};

struct Side {
  const Linear projection;
  const Gate gate;
  const Variable& out;

  Side(Team& team, const SideArguments& side, const Tensor& x, Linear::Use use)
      : projection(team, side.projection, x.size[2], use),
        gate(team, side.gate, x.size[2], projection.outputs()),
        out(side.out) {
    require(!projection || (team.backward() ? out.grad : out.value), "an output is missing");
    out.expect(projection.outputs(), x.size[0], x.size[1], "an output is not [channels, rows, n]");
  }
};

void project(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Tiling tiles(a.x.value);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps);
  const Side first(team, a.first, a.x.value, Linear::kRequired), second(team, a.second, a.x.value, Linear::kOptional);
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.addend.expect(rows, n, width, "the earlier gradient is not the shape of the input");
  expect_mask(a.mask.value, rows, n);

  team.run([&](const Task& task) {
    const Tile tile = tiles[task.index];
    const Norm::Result normed = norm.forward(read_tokens(a.x.value, tile, task.scratch), task);
    const Matrix y = normed.y;
    Matrix dy;
    for (const Side* side : {&first, &second}) {
      if (!side->projection) continue;
      if (!team.backward()) {
        const Matrix values = side->projection.forward(y, task);
        side->gate.forward(y, values, task);
        apply_mask(a.mask.value, tile, values);
        write_channels(values, side->out.value, tile);
        continue;
      }
      const Matrix gradient = read_channels(side->out.grad, tile, task.scratch);
      apply_mask(a.mask.value, tile, gradient);
      if (side->gate) {
        const Matrix opening = side->gate.opening(y, task);
        Gate::pass_gradient(opening, gradient);
        side->gate.backward(y, opening, side->projection.forward(y, task), gradient, dy, task);
      }
      side->projection.backward(y, gradient, dy, task);
    }
    if (!team.backward()) return;
    norm.backward(normed, dy, task);
    Epilogue{{}, a.addend}.add_and_write(dy, a.x.grad, tile);
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(project)
