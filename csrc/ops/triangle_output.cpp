// The last step of triangle multiplication: norm -> projection of the channel-major product, gated by the input.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs {
namespace {

struct Arguments {
  Call call;
  Variable x, product;  // The product's gradient may overwrite it.
  Affine norm, product_norm, output, gate;
  Variable out;
  Epilogue epilogue;
  double eps;
};

void triangle_output(const Arguments& a) {
  const auto [rows, n, width] = a.x.value.size;
  const Index channels = a.product.value.size[0];
  const Tiling tiles(a.x.value);
  Team team(a.call, tiles.count());
  const Norm norm(team, a.norm, width, a.eps), product_norm(team, a.product_norm, channels, a.eps);
  const Linear output(team, a.output, channels);
  const Gate gate(team, a.gate, width, output.outputs());
  require(a.product.value && (!team.backward() || a.product.grad), "the product is missing");
  a.x.expect(rows, n, width, "the gradient is not the shape of the input");
  a.product.expect(channels, rows, n, "the product is not [channels, rows, n]");
  a.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
  a.epilogue.expect(a.x, a.out, team.backward());

  team.run([&](const Task& task) {
    const Tile tile = tiles[task.index];
    const Norm::Result normed = norm.forward(read_tokens(a.x.value, tile, task.scratch), task);
    const Norm::Result product = product_norm.forward(read_channels(a.product.value, tile, task.scratch), task);
    const Matrix update = output.forward(product.y, task);
    if (!team.backward()) {
      gate.forward(normed.y, update, task);
      return a.epilogue.write_update(update, a.out, tile);
    }

    const Matrix gradient = a.epilogue.read_gradient(a.out, tile, task.scratch), opening = gate.opening(normed.y, task);
    Matrix dy, d_product;
    Gate::pass_gradient(opening, gradient);
    gate.backward(normed.y, opening, update, gradient, dy, task);
    output.backward(product.y, gradient, d_product, task);
    product_norm.backward(product, d_product, task);
    write_channels(d_product, a.product.grad, tile);
    if (gate) {
      norm.backward(normed, dy, task);
    } else {
      dy = normed.y;
      std::fill_n(dy.data, dy.rows * dy.stride, 0.f);
    }
    a.epilogue.add_and_write(dy, a.x.grad, tile);
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(triangle_output)
