// The bare core of attention, one row to a task.
#include "../core/entry.h"
#include "../core/softmax.h"

namespace fs {
namespace {

struct Arguments {
  Call call;
  Variable q, k, v, bias, mask, out;
  Index heads, additive;
  double scale;
};

void attention(const Arguments& a) {
  const Index rows = a.q.value.size[0], queries = a.q.value.size[1], channels = a.q.value.size[2];
  const Index keys = a.k.value.size[1];
  require(a.q.value && a.k.value && a.v.value && (a.call.backward ? a.out.grad : a.out.value), "a tensor is missing");
  a.q.expect(rows, queries, channels, "the gradient of q is not its shape");
  a.k.expect(rows, keys, channels, "k does not fit q");
  a.v.expect(rows, keys, channels, "v does not fit k");
  a.out.expect(rows, queries, channels, "the output is not the shape of q");
  expect_attention(a.bias, a.heads, channels, queries, keys);
  expect_mask(a.mask.value, rows, keys);
  a.mask.grad.expect(1, rows, keys, "the gradient of the mask is not its shape");

  // Rows can be tiny (one query and four templates), so that a task takes several.
  const Index per_task = std::max<Index>(1, 1024 / std::max<Index>(1, queries * keys));
  Team team(a.call, ceil_div(rows, per_task), a.bias.grad);
  const Sum d_bias = team.sum(a.bias.grad);

  team.run([&](const Task& all) {
    for (Index row = all.index * per_task; row < std::min(rows, (all.index + 1) * per_task); ++row) {
      Scratch scratch;
      const Task task{row, all.worker, scratch};
      const Tile of_queries = whole_row(row, queries), of_keys = whole_row(row, keys);
      const Heads inputs{read_tokens(a.q.value, of_queries, scratch), read_tokens(a.k.value, of_keys, scratch),
                         read_tokens(a.v.value, of_keys, scratch)};
      SoftmaxRow softmax(task, inputs, a.heads, float(a.scale), a.bias.value, a.mask.value, a.additive, row);
      if (!team.backward()) {
        write_tokens(softmax.forward(), a.out.value, of_queries);
        continue;
      }
      float* d_mask = a.mask.grad ? scratch.floats(keys) : nullptr;
      if (d_mask) std::fill_n(d_mask, keys, 0.f);
      const Heads d = softmax.backward(read_tokens(a.out.grad, of_queries, scratch), {}, d_bias.of(task), d_mask);
      write_tokens(d.q, a.q.grad, of_queries);
      write_tokens(d.k, a.k.grad, of_keys);
      write_tokens(d.v, a.v.grad, of_keys);
      if (d_mask) a.mask.grad.write(a.mask.grad.offset(0, row), keys, d_mask);
    }
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(attention)
