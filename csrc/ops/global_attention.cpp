// The extra MSA's column attention, one row to a task. The row's mean asks one query per head, and all heads share
// their keys and values.
#include "../core/entry.h"
#include "attention_layers.h"

namespace fs::global_attention {

using Arguments = AttentionArguments;

void attend(const AttentionLayers& l, const Task& task) {
  const Arguments& a = l.a;
  const bool backward = l.team.backward();
  const Index channels = l.query.outputs();
  const Tile row = whole_row(task.index, l.n);
  const Tiling tiles(row, l.width, 1);
  const auto zeros = [&](Index cols) {
    const Matrix one_row = task.scratch.matrix(1, cols);
    fill(one_row, 0);
    return one_row;
  };
  const auto by_head = [&](Matrix one_row) { return Matrix{one_row.data, a.heads, l.head_width, l.head_width}; };

  const float* mask = read_mask(a.mask.value, row, task.scratch);
  float count = 1e-10f;
  for (Index i = 0; i < l.n; ++i) count += mask[i];
  const Matrix k = task.scratch.matrix(l.n, l.head_width), v = task.scratch.matrix(l.n, l.head_width);
  const Matrix mean = zeros(l.width), heads = zeros(channels), d_heads = zeros(channels);
  const Between all{l.matrix(task.scratch, l.n, bool(l.gate)), {}, l.matrix(task.scratch, l.n, backward)};

  Crew(task).each(tiles.count(), [&](const Task& part) {
    const Range own = tiles.within(part.index);
    const Matrix normed = l.norm.forward(a.x.value, tiles[part.index], part).y;
    const Left y(normed, part.scratch);
    l.key.forward(y, k.slice(own));
    l.value.forward(y, v.slice(own));
    l.start(y, all.slice(own), tiles[part.index], part);
    each_vector(l.width, [&](auto lanes) {
      Vec total{};
      for (Index i = 0; i < own.count; ++i) total += lanes.get(normed[i]) * mask[own.first + i];
      lanes.set(mean[0], lanes.get(mean[0]) + total / count);
    });
    for (Index i = own.first; backward && i < own.end(); ++i) add(all.d_attended[i], channels, d_heads[0]);
  });

  const Matrix q = l.query.forward(Left(mean, task.scratch), task);
  Softmax softmax(task, {by_head(q), k, v}, l.scale, l.bias, 0, {a.mask.value, false, task.index});
  backward ? softmax.backward(by_head(d_heads), by_head(heads)) : softmax.forward(by_head(heads));
  Matrix d_mean;
  if (backward) l.query.backward(Right(mean, task.scratch), q, d_mean, task);

  Crew(task).each(tiles.count(), [&](const Task& part) {
    const Range own = tiles.within(part.index);
    const Tile tile = tiles[part.index];
    Between between = all.slice(own);
    between.attended = l.matrix(part.scratch, own.count);
    for (Index i = 0; i < own.count; ++i) copy(heads[0], channels, between.attended[i]);
    if (!backward) return l.finish_forward(between, tile, part);

    const Norm::Result normed = l.norm.forward(a.x.value, tile, part);
    const Right y(normed.y, part.scratch);
    Matrix dy = part.scratch.matrix(own.count, l.width);
    each_vector(dy, [&](Index i, auto lanes) {
      lanes.set(dy[i], lanes.get(d_mean[0]) * (mask[own.first + i] / count));
    });
    l.key.backward(y, k.slice(own), dy, part);
    l.value.backward(y, v.slice(own), dy, part);
    l.finish_backward(normed, y, dy, between, tile, part);
  });
}

void run(const Arguments& a) {
  require(!a.bias.value, "global attention takes no bias");
  AttentionLayers l(a, true);
  l.team.run(l.n ? l.rows : 0, [&](const Task& task) { attend(l, task); });
}

}  // namespace fs::global_attention

FS_KERNEL(global_attention)
