// The cubic step of triangle multiplication. Torch's own is half as fast on AMD cores, has no fast bfloat16 on CPUs
// that lack the instructions, and cannot work in place.
#include "../core/entry.h"

namespace fs::bmm {

constexpr Index kRows = 96, kColumns = 512;

struct Arguments {
  Call call;
  Tensor a, b, out;  // Each may be transposed. `out` may be b: a task reads all of its columns before it writes one.
};

void run(const Arguments& a) {
  const Index batches = a.a.size[0], rows = a.a.size[1], depth = a.a.size[2], cols = a.b.size[2];
  require(a.a && a.b && a.out, "a tensor is missing");
  a.b.expect_shape(batches, depth, cols, "the operands do not fit each other");
  a.out.expect_shape(batches, rows, cols, "the product has the wrong shape");
  for (const Tensor* t : {&a.a, &a.b, &a.out}) require(t->is_matrices(), "a tensor is contiguous along neither axis");

  // Narrower bands, while that evens out the workers' shares.
  Split bands = Split::at_most(cols, kColumns, 32);
  const auto uneven = [&](Index tasks) { return round_up(tasks, a.call.threads) * 15 > tasks * 16; };
  while (uneven(batches * bands.parts) && (bands.parts + 1) * 64 <= cols) ++bands.parts;
  const Split blocks = Split::at_most(rows, kRows, 48);

  Team(a.call, batches * bands.parts).run(batches * bands.parts, [&](const Task& task) {
    const Index batch = task.index / bands.parts;
    const Range band = bands[task.index % bands.parts], all{0, depth};
    Left left(task.scratch, kRows, depth);
    Right right(task.scratch, depth, band.count);
    const Matrix sums = task.scratch.matrix(kRows, band.count);
    a.b.typed([&](auto* elements) { right.pack(a.b.view(elements, batch).block(all, band)); });
    for (Index i = 0; i < blocks.parts; ++i) {
      const Matrix out = sums.slice({0, blocks[i].count});
      a.a.typed([&](auto* elements) { left.pack(a.a.view(elements, batch).block(blocks[i], all)); });
      gemm(left, right, out);
      a.out.write_block(batch, blocks[i], band, out);
    }
  });
}

}  // namespace fs::bmm

FS_KERNEL(bmm)
