// Laying operands out for the inner loop.
#include <type_traits>

#include "tile.h"

namespace fs {

namespace {

// Makes words of neighbours in each row of `from`, which is stored by rows. Words past its end are zero.
template <class T>
void words_across(ViewOf<T> from, Matrix to) {
  for (Index i = 0; i < from.rows; ++i) {
    const T* row = from[i];
#ifdef FS_BF16
    const auto get = [&](Index at) {
      if (at + kLanes <= from.cols) return load(row + at);
      return at < from.cols ? Part{at, int(from.cols - at)}.get(row) : Vec{};
    };
    Index at = 0;
    for (; 2 * (at + kLanes) <= from.cols; at += kLanes) {
      if constexpr (std::is_same_v<T, Bf16>) {
        std::memcpy(to[i] + at, row + 2 * at, sizeof(Vec));
      } else {
        store(to[i] + at, pair_neighbours(load(row + 2 * at), load(row + 2 * at + kLanes)));
      }
    }
    for (; at < to.cols; at += kLanes) store(to[i] + at, pair_neighbours(get(2 * at), get(2 * at + kLanes)));
#else
    copy(row, from.cols, to[i]);
#endif
  }
}

// Makes words of neighbours in each column. It writes whole vectors.
template <class T>
void words_down(ViewOf<T> from, Matrix to) {
  const Index whole = from.rows / kPerWord;
#ifdef FS_BF16
  each_vector(to.slice({0, whole}), [&](Index word, auto v) {
    store(to[word] + v.at, pair_lanes(v.get(from[2 * word]), v.get(from[2 * word + 1])));
  });
  each_vector(to.slice({whole, to.rows - whole}), [&](Index i, auto v) {
    store(to[whole + i] + v.at, pair_lanes(i == 0 && from.rows % 2 ? v.get(from[2 * whole]) : Vec{}, Vec{}));
  });
#else
  each_vector(to.slice({0, whole}), [&](Index word, auto v) { store(to[word] + v.at, v.get(from[word])); });
#endif
}

// Fills `to` with the words of a matrix that is stored the other way round. `make` is one of the two above.
template <class T>
void transposed_words(ViewOf<T> from, Matrix to, void make(ViewOf<T>, Matrix)) {
  if constexpr (kPerWord == 1 && std::is_same_v<T, float>) {
    copy(from, to);
  } else {
    Scratch scratch;
    const Matrix words = scratch.matrix(to.cols, to.rows);
    make(from.t(), words);
    copy(words.t(), to);
  }
}

}  // namespace

Left::Left(Scratch& scratch, Index most_rows, Index most_depth)
    : room_(scratch.matrix(round_up(most_rows, kRowStep), words_in(most_depth))) {}

Left::Left(View a, Scratch& scratch) : words_(a) {
  if (kPerWord == 1) return;
  if (kReadsColumns && !a.by_rows()) {
    const Matrix words = scratch.matrix(words_in(a.cols), a.rows);
    words_down(a.t(), words);
    words_ = words.t();
  } else {
    (*this = Left(scratch, a.rows, a.cols)).pack(a);
  }
}

template <class T>
const Left& Left::pack(ViewOf<T> a) {
  const Matrix words{room_.data, a.rows, words_in(a.cols), room_.stride};
  a.by_rows() ? words_across(a, words) : transposed_words(a, words, words_down<T>);
  arrange_left(words);
  words_ = words;
  return *this;
}

Right::Right(Scratch& scratch, Index most_depth, Index most_cols)
    : room_(scratch.floats(words_in(most_depth) * round_up(most_cols, kLanes))) {}

Right::Right(View b, Scratch& scratch) : Right(b) {
  if (kPerWord > 1 || !b.by_rows()) (*this = Right(scratch, b.rows, b.cols)).pack(b);
}

View Right::panel(Range cols) const {
  if (!room_) return unpacked_.block({0, words_}, cols);
  return {room_ + cols.first * words_, words_, cols.count, round_up(cols.count, kLanes), 1};
}

template <class T>
const Right& Right::pack(ViewOf<T> b) {
  words_ = words_in(b.rows);
  for (Index col = 0; col < b.cols; col += kPanel) {
    const ViewOf<T> part = b.block({0, b.rows}, {col, std::min(kPanel, b.cols - col)});
    const Matrix panel{room_ + col * words_, words_, part.cols, round_up(part.cols, kLanes)};
    if (b.by_rows()) {
      words_down(part, panel);
    } else {
      if (panel.cols < panel.stride) std::fill_n(panel.data, words_ * panel.stride, 0.f);
      transposed_words(part, panel, words_across<T>);
    }
    arrange_right(panel);
  }
  return *this;
}

template const Left& Left::pack(ViewOf<float>);
template const Left& Left::pack(ViewOf<Bf16>);
template const Right& Right::pack(ViewOf<float>);
template const Right& Right::pack(ViewOf<Bf16>);

}  // namespace fs
