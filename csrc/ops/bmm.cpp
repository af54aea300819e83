// The cubic step of triangle multiplication. Torch's own is half as fast on AMD cores, and has no fast bfloat16 on
// CPUs that lack the instructions.
#include "../core/entry.h"

namespace fs {
namespace {

constexpr Index kRows = 132, kColumns = 512;

struct Arguments {
  Call call;
  Tensor a, b, out;  // Either operand may be transposed.
};

bool by_rows(const Tensor& t) { return t.stride[2] == 1 || t.size[2] <= 1; }

View read_block(const Tensor& t, Index batch, Index row, Index height, Index col, Index width, Scratch& scratch) {
  const bool plain = by_rows(t);
  const Matrix m = plain ? scratch.matrix(height, width) : scratch.matrix(width, height);
  for (Index i = 0; i < m.rows; ++i) t.read(t.offset(batch, row + plain * i, col + !plain * i), m.cols, m[i]);
  return plain ? View(m) : m.t();
}

void bmm(const Arguments& a) {
  const Index batches = a.a.size[0], rows = a.a.size[1], depth = a.a.size[2], cols = a.b.size[2];
  require(a.a && a.b && a.out, "a tensor is missing");
  a.b.expect_shape(batches, depth, cols, "the operands do not fit each other");
  a.out.expect(batches, rows, cols, "the product has the wrong shape");
  for (const Tensor* t : {&a.a, &a.b})
    require(by_rows(*t) || t->stride[1] == 1 || t->size[1] <= 1, "an operand is contiguous along neither axis");

  const Index blocks = ceil_div(cols, kColumns);
  Team(a.call, batches * blocks).run([&](const Task& task) {
    const Index batch = task.index / blocks, col = task.index % blocks * kColumns;
    const Index width = std::min(kColumns, cols - col);
    Packed right(task.scratch, depth, width);
    {
      Scratch scratch;
      right.pack(read_block(a.b, batch, 0, depth, col, width, scratch));
    }
    for (Index row = 0; row < rows; row += kRows) {
      Scratch scratch;
      const Matrix out = scratch.matrix(std::min(kRows, rows - row), width);
      gemm(read_block(a.a, batch, row, out.rows, 0, depth, scratch), right, out);
      for (Index i = 0; i < out.rows; ++i) a.out.write(a.out.offset(batch, row + i, col), width, out[i]);
    }
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(bmm)
