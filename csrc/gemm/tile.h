// The inner loop, which is one of three. Each header gives:
//
//   kTileRows, kPanel    the height and the width of its tile of sums
//   kWordStep            the depth is padded with zeros to a multiple of this many words
//   kRowStep             it may read the left operand's rows up to a multiple of this
//   kReadsColumns        whether the left operand may be stored by columns
//   arrange_left, arrange_right   a last shuffle of an operand's words, in place
//   enter, leave         what a thread does before its first product, and after its last
//   multiply_strip
#pragma once

#include "gemm.h"

namespace fs {

#ifdef FS_BF16
constexpr Index kPerWord = 2;
#else
constexpr Index kPerWord = 1;
#endif

// c = start + a b, for one panel of b. Both operands are words.
struct Strip {
  View a, b;
  Matrix c;
  Start start;
  const float* next;  // The panel that follows, or null.
};

// Writes a tile that is only partly inside c, from sums that are `stride` apart.
FS_NOINLINE inline void finish_part(const Strip& s, Index row, Index rows, const float* sums, Index stride) {
  each_vector(s.c.slice({row, std::min(rows, s.c.rows - row)}), [&](Index i, auto v) {
    const Vec start = s.start.data ? v.get(s.start.at(row + i, 0).data) : Vec{};
    v.set(s.c[row + i], v.get(sums + i * stride) + start);
  });
}

// Writes a tile of registers. The start comes last, so that a long sum over many calls is rounded once a call and not
// once a term.
template <int Rows, int Vectors>
FS_INLINE void finish_tile(const Strip& s, Index row, Vec (&sums)[Rows][Vectors]) {
  const auto each = [&](auto body) {
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) body(r, v * kLanes, sums[r][v]);
    }
  };
  if (__builtin_expect(s.c.cols < Vectors * kLanes || row + Rows > s.c.rows, 0)) {
    float spilled[Rows * Vectors * kLanes];
    each([&](int r, int col, Vec sum) { store(spilled + r * Vectors * kLanes + col, sum); });
    return finish_part(s, row, Rows, spilled, Vectors * kLanes);
  }
  if (const float* start = s.start.data) {
    start += row * s.start.stride;
    each([&](int r, int col, Vec& sum) { sum += load(start + r * s.start.stride + col); });
  }
  each([&](int r, int col, Vec sum) { store(s.c[row + r] + col, sum); });
}

}  // namespace fs

#if defined(FS_AMX)
#include "tile_amx.h"
#elif defined(FS_BF16) && defined(__aarch64__) && !defined(FS_EMULATED)
#include "tile_mmla.h"
#else
#include "tile_vector.h"
#endif

namespace fs {

constexpr Index words_in(Index depth) { return round_up(ceil_div(depth, kPerWord), kWordStep); }

}  // namespace fs
