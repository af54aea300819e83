// outer product -> projection -> division by the count, a small rectangle of residue pairs at a time.
#include "../core/entry.h"
#include "../core/layers.h"

namespace fs::outer_product_mean {

// The sides of one rectangle's product, in channels: 6 x 8 residues at AlphaFold's width.
constexpr Index kHeight = 192, kWidth = 256;

// Rectangles side by side share their left operand. So many have their right operands laid out at one time.
constexpr Index kAbreast = 4;

struct Arguments {
  Call call;
  Variable a, b;     // [residues, channels, sequences]
  Variable divisor;  // [rows, n]
  Affine output;
  Variable out;
  Epilogue epilogue;
};

// Calls body(some residues of an operand, as [residues * channels, sequences]).
template <class Body>
void with_residues(const Tensor& t, Range residues, Body body) {
  t.typed([&](auto* elements) {
    auto view = t.view(elements, residues.first);
    view.rows *= residues.count;
    if (residues.count == 1 || t.stride[0] == t.size[1] * t.stride[1]) return body(view);
    Scratch scratch;
    body(View(read_tokens(t, {residues.first * t.size[1], view.rows, t.size[1]}, scratch)));
  });
}

// Some residues of an operand, ready to be multiplied. Backward needs them the other way round too, and has somewhere
// to add their gradient.
template <class Operand>
struct Residues {
  Range range;
  Operand operand;
  Right plain;
  Matrix gradient;
};

struct Kernel {
  const Arguments& args;
  const Linear& output;
  const Index a_width = args.a.value.size[1], b_width = args.b.value.size[1], sequences = args.a.value.size[2];

  void rectangle(const Residues<Left>& a, const Residues<Right>& b, const Task& task) const {
    const Index rows = a.range.count, cols = b.range.count, n = args.b.value.size[0];
    const Matrix grid = task.scratch.matrix(rows * a_width, cols * b_width);
    const Matrix pairs = task.scratch.matrix(rows * cols, a_width * b_width);
    // Calls move(in the grid, in the pair's row) for each run of b's channels.
    const auto each_run = [&](Matrix by_pair, auto move) {
      for (Index i = 0; i < rows; ++i)
        for (Index c = 0; c < a_width; ++c)
          for (Index j = 0; j < cols; ++j)
            move(grid[i * a_width + c] + j * b_width, by_pair[i * cols + j] + c * b_width);
    };
    const auto tile_of = [&](Index i) { return Tile{(a.range.first + i) * n + b.range.first, cols, n}; };
    const auto divide = [&](Matrix tokens, Index i) {
      for (Index j = 0; j < cols; ++j)
        multiply(tokens[j], tokens.cols, 1 / args.divisor.value.at(a.range.first + i, b.range.first + j));
      return tokens;
    };
    gemm(a.operand, b.operand, grid);
    each_run(pairs, [&](float* in_grid, float* in_pair) { copy(in_grid, b_width, in_pair); });

    if (!args.call.backward) {
      const Matrix update = output.forward(Left(pairs, task.scratch), task);
      for (Index i = 0; i < rows; ++i)
        args.epilogue.write_update(divide(update.slice({i * cols, cols}), i), args.out, tile_of(i));
      return;
    }
    const Matrix gradient = task.scratch.matrix(pairs.rows, output.outputs());
    for (Index i = 0; i < rows; ++i) {
      const Matrix given = args.epilogue.read_gradient(args.out, tile_of(i), task.scratch);
      copy(divide(given, i), gradient.slice({i * cols, cols}));
    }
    output.weight_gradient(Right(pairs, task.scratch), gradient, task);
    Matrix d_pairs;
    output.input_gradient(gradient, d_pairs, task);
    each_run(d_pairs, [&](float* in_grid, float* in_pair) { copy(in_pair, b_width, in_grid); });
    if (a.gradient) gemm(grid, b.plain, a.gradient, onto(a.gradient));
    if (b.gradient) gemm(grid.t(), a.plain, b.gradient, onto(b.gradient));
  }

  // `da` and `db` are for these residues only, and false where they are not wanted.
  void cell(Range rows, Range cols, Matrix da, Matrix db, const Task& task) const {
    const Split heights = Split::at_most(rows.count, std::max<Index>(1, kHeight / a_width));
    const Split widths = Split::at_most(cols.count, std::max<Index>(1, kWidth / b_width));
    Crew(task).each(ceil_div(widths.parts, kAbreast), [&](const Task& band) {
      const Index count = std::min(kAbreast, widths.parts - band.index * kAbreast);
      Residues<Right> right[kAbreast];
      for (Index j = 0; j < count; ++j) {
        const Range own = widths[band.index * kAbreast + j], channels{own.first * b_width, own.count * b_width};
        Residues<Right>& b = right[j];
        b = {{cols.first + own.first, own.count}, {band.scratch, sequences, channels.count}, {}, db.slice(channels)};
        if (da) b.plain = {band.scratch, channels.count, sequences};
        with_residues(args.b.value, b.range, [&](auto view) {
          b.operand.pack(view.t());
          if (da) b.plain.pack(view);
        });
      }
      Crew(band).each(heights.parts, [&](const Task& line) {
        const Range own = heights[line.index], channels{own.first * a_width, own.count * a_width};
        const Range residues{rows.first + own.first, own.count};
        Residues<Left> a{residues, {line.scratch, channels.count, sequences}, {}, da.slice(channels)};
        if (db) a.plain = {line.scratch, channels.count, sequences};
        with_residues(args.a.value, a.range, [&](auto view) {
          a.operand.pack(view);
          if (db) a.plain.pack(view);
        });
        Crew(line).each(count, [&](const Task& one) { rectangle(a, right[one.index], one); });
      });
    });
  }
};

// The cells' shares of an operand's gradient: a whole copy for each line of cells that crosses it.
struct Shares {
  const Tensor& grad;
  const Index copies, rows = grad.size[0] * grad.size[1];
  Matrix all;

  Shares(Team& team, const Tensor& grad, Index copies) : grad(grad), copies(copies) {
    if (grad) all = team.shared().matrix(copies * rows, grad.size[2]);
  }

  Matrix zeroed(Index copy, Range residues) const {
    const Matrix part = all.slice({copy * rows + residues.first * grad.size[1], residues.count * grad.size[1]});
    fill(part, 0);
    return part;
  }

  void write(Team& team) const {
    if (!grad) return;
    team.each(grad.size[0], [&](const Task& task) {
      const Tile tile = whole_row(task.index, grad.size[1]);
      for (Index row = tile.first; row < tile.first + tile.count; ++row)
        for (Index copy = 1; copy < copies; ++copy) add(all[copy * rows + row], all.cols, all[row]);
      write_tokens(all.slice({tile.first, tile.count}), grad, tile);
    });
  }
};

void run(const Arguments& args) {
  const Tensor &a = args.a.value, &b = args.b.value, &divisor = args.divisor.value;
  const Index rows = a.size[0], n = b.size[0], a_width = a.size[1], b_width = b.size[1], sequences = a.size[2];
  require(a && b && divisor && a_width > 0 && b_width > 0, "a tensor is missing");
  args.a.expect(rows, a_width, sequences, "the gradient of a is not its shape");
  args.b.expect(n, b_width, sequences, "a and b differ in their number of sequences");
  expect_mask(divisor, rows, n);

  Team team(args.call, ceil_div(rows * n, 16));
  const Linear output(team, args.output, a_width * b_width, Linear::kLast);
  args.out.expect(rows, n, output.outputs(), "the output has the wrong shape");
  args.epilogue.expect(args.out, args.out, team.backward());

  // The pair is cut into a cell for each worker, in as square a grid as there is, which needs the fewest shares.
  // Forward has no shares, and cuts finer so that a slow worker can be helped.
  Index across = 1;
  for (Index side = 2; side * side <= team.workers(); ++side) across = team.workers() % side ? across : side;
  Split down{rows, team.workers() / across};
  if (!team.backward()) {
    down.parts *= std::max<Index>(1, rows / down.parts / 48);
    across *= std::max<Index>(1, n / across / 32);
  }
  const Shares da(team, args.a.grad, across), db(team, args.b.grad, down.parts);

  const Kernel kernel{args, output};
  team.run(down.parts * across, [&](const Task& task) {
    const Index i = task.index / across, j = task.index % across;
    const Range some_rows = down[i], some_cols = Split{n, across}[j];
    const Matrix own_da = da.zeroed(j, some_rows), own_db = db.zeroed(i, some_cols);
    if (some_rows.count && some_cols.count) kernel.cell(some_rows, some_cols, own_da, own_db, task);
  });
  da.write(team);
  db.write(team);
}

}  // namespace fs::outer_product_mean

FS_KERNEL(outer_product_mean)
