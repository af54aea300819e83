// norm -> q, k, v, gate -> softmax -> gate -> projection, within each row.
#include "../core/entry.h"
#include "attention_layers.h"

namespace fs::gated_attention {

using Arguments = AttentionArguments;

// Three stages: project tiles of tokens, attend head by head, and finish the tiles.
void attend(const AttentionLayers& l, Range rows, const Crew& crew) {
  const Arguments& a = l.a;
  const bool backward = l.team.backward();
  const Index tokens = rows.count * l.n;
  const Tiling tiles({rows.first * l.n, tokens, l.n}, l.width, crew.size());
  const Matrix q = l.matrix(crew.scratch, tokens), k = l.matrix(crew.scratch, tokens);
  const Matrix v = l.matrix(crew.scratch, tokens);
  const Between all{l.matrix(crew.scratch, tokens, bool(l.gate)), backward ? l.matrix(crew.scratch, tokens) : q,
                    l.matrix(crew.scratch, tokens, backward)};

  crew.each(tiles.count(), [&](const Task& task) {
    const Range own = tiles.within(task.index);
    const Left y(l.norm.forward(a.x.value, tiles[task.index], task).y, task.scratch);
    l.query.forward(y, q.slice(own));
    l.key.forward(y, k.slice(own));
    l.value.forward(y, v.slice(own));
    l.start(y, all.slice(own), tiles[task.index], task);
  });

  crew.each(rows.count * a.heads, [&](const Task& task) {
    const Index row = task.index / a.heads, head = task.index % a.heads;
    const auto own = [&](Matrix m) { return m.slice({row * l.n, l.n}).columns({head * l.head_width, l.head_width}); };
    Softmax softmax(task, {own(q), own(k), own(v)}, l.scale, l.bias, head, {a.mask.value, false, rows.first + row});
    backward ? softmax.backward(own(all.d_attended), own(all.attended)) : softmax.forward(own(all.attended));
  });

  crew.each(tiles.count(), [&](const Task& task) {
    const Range own = tiles.within(task.index);
    const Tile tile = tiles[task.index];
    if (!backward) return l.finish_forward(all.slice(own), tile, task);
    const Norm::Result normed = l.norm.forward(a.x.value, tile, task);
    const Right y(normed.y, task.scratch);
    Matrix dy;
    l.query.backward(y, q.slice(own), dy, task);
    l.key.backward(y, k.slice(own), dy, task);
    l.value.backward(y, v.slice(own), dy, task);
    l.finish_backward(normed, y, dy, all.slice(own), tile, task);
  });
}

// A worker takes a row through all stages alone, in its own cache. The rows that are left when they have been dealt
// out evenly are done by all together.
void run(const Arguments& a) {
  AttentionLayers l(a, false);
  const Index rows = l.n ? l.rows : 0, left = rows % l.team.workers();
  l.team.each(rows - left, [&](const Task& task) { attend(l, {task.index, 1}, Crew(task)); });
  if (left) attend(l, {rows - left, left}, Crew(l.team));
  l.team.finish();
  l.bias.write_gradient(l.team);
}

}  // namespace fs::gated_attention

FS_KERNEL(gated_attention)
