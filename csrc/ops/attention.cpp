// The bare core of attention, one row to a task.
#include "../core/entry.h"
#include "../core/softmax.h"

namespace fs::attention {

struct Arguments {
  Call call;
  Variable q, k, v, bias, mask, out;
  Index heads, additive;
  double scale;
};

void run(const Arguments& a) {
  const Index rows = a.q.value.size[0], queries = a.q.value.size[1], channels = a.q.value.size[2];
  const Index keys = a.k.value.size[1];
  require(a.q.value && a.k.value && a.v.value && (a.call.backward ? a.out.grad : a.out.value), "a tensor is missing");
  require(a.heads > 0 && channels % a.heads == 0, "the channels do not divide into that many heads");
  a.q.expect(rows, queries, channels, "the gradient of q is not its shape");
  a.k.expect(rows, keys, channels, "k does not fit q");
  a.v.expect(rows, keys, channels, "v does not fit k");
  a.out.expect(rows, queries, channels, "the output is not the shape of q");
  expect_mask(a.mask.value, rows, keys);
  a.mask.grad.expect(1, rows, keys, "the gradient of the mask is not its shape");

  // The heads of a row go apart if rows are few, unless they all add to the gradient of its mask.
  const Index width = channels / a.heads, parts = rows < 8 * a.call.threads && !a.mask.grad ? a.heads : 1;
  Team team(a.call, rows * parts, a.bias.grad);
  const ScoreBias bias(team, a.bias, a.heads, queries, keys);

  team.run(rows * parts, [&](const Task& task) {
    const Index row = task.index / parts;
    const Range heads = Split{a.heads, parts}[task.index % parts], own{heads.first * width, heads.count * width};
    const auto read = [&](const Tensor& t) {
      return read_tokens(t.narrow(2, own), whole_row(row, t.size[1]), task.scratch);
    };
    const auto write = [&](Matrix m, const Tensor& t) { write_tokens(m, t.narrow(2, own), whole_row(row, m.rows)); };
    const Matrix q = read(a.q.value), k = read(a.k.value), v = read(a.v.value);
    const Matrix d_out = team.backward() ? read(a.out.grad) : Matrix{};
    float* d_mask = a.mask.grad ? task.scratch.floats(keys) : nullptr;
    if (d_mask) std::fill_n(d_mask, keys, 0.f);

    Crew(task).each(heads.count, [&](const Task& one) {
      const Range head{one.index * width, width};
      Softmax softmax(one, {q.columns(head), k.columns(head), v.columns(head)}, float(a.scale), bias,
                      heads.first + one.index, {a.mask.value, a.additive != 0, row});
      d_out ? softmax.backward(d_out.columns(head), {}, d_mask) : softmax.forward(q.columns(head));
    });

    if (!d_out) return write(q, a.out.value);
    write(q, a.q.grad), write(k, a.k.grad), write(v, a.v.grad);
    if (d_mask) a.mask.grad.write(a.mask.grad.offset(0, row), keys, d_mask);
  });
  bias.write_gradient(team);
}

}  // namespace fs::attention

FS_KERNEL(attention)
