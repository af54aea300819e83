// outer product -> projection -> division by the count, a small rectangle of residue pairs at a time.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs {
namespace {

// The sides of one rectangle's product, in channels: 6 x 8 residues at AlphaFold's width.
constexpr Index kHeight = 192, kWidth = 256;

struct Arguments {
  Call call;
  Variable a, b;     // [residues, channels, sequences]
  Variable divisor;  // [rows, n]
  Affine output;
  Variable out;
  Epilogue epilogue;
};

// Some residues of an operand, as [residues * channels, sequences].
Matrix read_residues(const Tensor& t, Index first, Index count, Scratch& scratch) {
  return read_tokens(t, {first * t.size[1], count * t.size[1], t.size[1]}, scratch);
}

void outer_product_mean(const Arguments& args) {
  const Tensor &a = args.a.value, &b = args.b.value, &divisor = args.divisor.value;
  const Index rows = a.size[0], n = b.size[0], a_width = a.size[1], b_width = b.size[1], sequences = a.size[2];
  require(a && b && divisor && a_width > 0 && b_width > 0, "a tensor is missing");
  args.a.expect(rows, a_width, sequences, "the gradient of a is not its shape");
  args.b.expect(n, b_width, sequences, "a and b differ in their number of sequences");
  expect_mask(divisor, rows, n);

  // A task is a band of columns, so that it alone adds to their part of b's gradient. Forward, it need not be whole.
  const Index height = std::max<Index>(1, kHeight / a_width), width = std::max<Index>(1, kWidth / b_width);
  const Index bands = ceil_div(n, width), band_rows = args.call.backward ? std::max<Index>(1, rows) : 16 * height;
  Team team(args.call, bands * std::max<Index>(1, ceil_div(rows, band_rows)), args.a.grad);
  const Linear output(team, args.output, a_width * b_width, Linear::kLast);
  args.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
  args.epilogue.expect(args.out, args.out, team.backward());
  const Sum da = team.sum(args.a.grad);

  team.run([&](const Task& band) {
    const Index col = band.index % bands * width, cols = std::min(width, n - col), top = band.index / bands * band_rows;
    const Matrix right = read_residues(b, col, cols, band.scratch);
    Packed right_t(band.scratch, sequences, right.rows), right_plain;
    right_t.pack(right.t());
    if (da) (right_plain = Packed(band.scratch, right.rows, sequences)).pack(right);
    const Matrix db = args.b.grad ? band.scratch.matrix(right.rows, sequences) : Matrix{};
    std::fill_n(db.data, db.rows * db.stride, 0.f);

    for (Index row = top; row < std::min(rows, top + band_rows); row += height) {
      Scratch scratch;
      const Task task{band.index, band.worker, scratch};
      const Index count = std::min(height, rows - row);
      const Matrix left = read_residues(a, row, count, scratch), grid = scratch.matrix(left.rows, right.rows);
      const Matrix pairs = scratch.matrix(count * cols, a_width * b_width);
      // Calls move(in the grid, in the pair's row) for each run of b's channels.
      const auto each_run = [&](Matrix by_pair, auto move) {
        for (Index i = 0; i < count; ++i)
          for (Index j = 0; j < cols; ++j)
            for (Index c = 0; c < a_width; ++c)
              move(grid[i * a_width + c] + j * b_width, by_pair[i * cols + j] + c * b_width);
      };
      const auto tile_of = [&](Index i) { return Tile{(row + i) * n + col, cols, n}; };
      const auto divide = [&](Matrix tokens, Index i) {
        for (Index j = 0; j < cols; ++j) multiply(tokens[j], tokens.cols, 1 / divisor.at(row + i, col + j));
        return tokens;
      };
      gemm(left, right_t, grid);
      each_run(pairs, [&](float* in_grid, float* in_pair) { copy(in_grid, b_width, in_pair); });

      if (!team.backward()) {
        const Matrix update = output.forward(pairs, task);
        for (Index i = 0; i < count; ++i)
          args.epilogue.write_update(divide(update.slice(i * cols, cols), i), args.out, tile_of(i));
        continue;
      }
      const Matrix gradient = scratch.matrix(pairs.rows, output.outputs());
      for (Index i = 0; i < count; ++i) {
        const Matrix part = divide(args.epilogue.read_gradient(args.out, tile_of(i), scratch), i);
        for (Index j = 0; j < cols; ++j) copy(part[j], part.cols, gradient[i * cols + j]);
      }
      Matrix d_pairs;
      output.backward(pairs, gradient, d_pairs, task);
      each_run(d_pairs, [&](float* in_grid, float* in_pair) { copy(in_pair, b_width, in_grid); });
      if (da) {
        const Matrix part = da.of(task).slice(row * a_width, left.rows);
        gemm(grid, right_plain, part, onto(part));
      }
      if (db) gemm(grid.t(), left, db, onto(db));
    }
    write_tokens(db, args.b.grad, {col * b_width, right.rows, b_width});
  });
}

}  // namespace
}  // namespace fs

FS_KERNEL(outer_product_mean)
