// The last step of triangle multiplication: norm -> projection of the channel-major product, gated by the input.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs::triangle_output {

struct Arguments {
  Call call;
  Variable x, product;
  Affine norm, product_norm, output, gate;
  Variable out;
  Epilogue epilogue;
  double eps;
};

void run(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Index channels = a.product.value.size[0];
  const Tiling tiles(a.x.value, a.call.threads);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps), product_norm(team, a.product_norm, channels, a.eps);
  const Linear output(team, a.output, channels), gate(team, a.gate, width, Linear::kOptional);
  require(!gate || gate.outputs() == output.outputs(), "a gate is not as wide as what it gates");
  require(a.product.value && (!team.backward() || a.product.grad), "the product is missing");
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.product.expect(channels, rows, n, "the product is not [channels, rows, n]");
  a.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
  a.epilogue.expect(a.x, a.out, team.backward());

  team.run(tiles.count(), [&](const Task& task) {
    const Tile tile = tiles[task.index];
    Scratch& scratch = task.scratch;
    const Matrix planes = read_channels(a.product.value, tile, scratch);
    const Norm::Result product = product_norm.forward(transposed(planes, scratch), task);
    const Matrix update = output.forward(Left(product.y, scratch), task);
    const Norm::Result normed = norm.forward(a.x.value, tile, task);
    const Matrix logits = gate ? gate.forward(Left(normed.y, scratch), task) : Matrix{};
    if (!team.backward()) {
      apply_gate(logits, update);
      return a.epilogue.write_update(update, a.out, tile);
    }

    const Matrix gradient = a.epilogue.read_gradient(a.out, tile, scratch);
    open_gate(logits, gradient);
    differentiate_gate(logits, update, gradient);
    Matrix dy, d_product;
    if (gate) {
      gate.backward(Right(normed.y, scratch), logits, dy, task);
      norm.backward(normed, dy, task);
    } else {
      fill(dy = normed.y, 0);
    }
    a.epilogue.add_and_write(dy, a.x.grad, tile);

    output.backward(Right(product.y, scratch), gradient, d_product, task);
    product_norm.backward(product, d_product, task);
    copy(d_product.t(), planes);
    write_channels(planes, a.product.grad, tile);
  });
}

}  // namespace fs::triangle_output

FS_KERNEL(triangle_output)
