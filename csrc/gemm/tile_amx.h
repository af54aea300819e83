// Intel's AMX: 2 x 2 of its registers hold sums, two hold a, and two hold b. See tile.h.
#pragma once

#include "amx.h"

namespace fs {

constexpr Index kTileRows = 32, kPanel = 32, kWordStep = 16, kRowStep = 16;
constexpr bool kReadsColumns = false;

inline void arrange_left(Matrix) {}
inline void arrange_right(Matrix) {}

// Torch's own products run on the same threads, and may count on the configuration that they left.
inline void enter(char* before) {
  amx::save_config(before);
  amx::load_config(&amx::kWholeTiles);
}

inline void leave(const char* before) { amx::load_config(before); }

template <bool Tall, bool Wide>
FS_INLINE void tile(const Strip& s, Index row) {
  // Calls body(register, row, column) for each register of sums.
  const auto each = [](auto body) {
    body(std::integral_constant<int, 0>(), 0, 0);
    if (Wide) body(std::integral_constant<int, 1>(), 0, 16);
    if (Tall) body(std::integral_constant<int, 2>(), 16, 0);
    if (Tall && Wide) body(std::integral_constant<int, 3>(), 16, 16);
  };
  const bool whole = s.c.cols == (Wide ? 32 : 16) && row + (Tall ? 32 : 16) <= s.c.rows;
  each([&](auto t, int i, int j) {
    whole && s.start.data ? amx::load<t()>(s.start.at(row + i, j).data, s.start.stride) : amx::zero<t()>();
  });
  for (Index word = 0; word < s.a.cols; word += 16) {
    amx::load<4>(s.a[row] + word, s.a.row_step);
    amx::load<6>(s.b[word], s.b.row_step);
    amx::multiply_add<0, 4, 6>();
    if (Wide) amx::load<7>(s.b[word] + 16, s.b.row_step), amx::multiply_add<1, 4, 7>();
    if (Tall) amx::load<5>(s.a[row + 16] + word, s.a.row_step), amx::multiply_add<2, 5, 6>();
    if (Tall && Wide) amx::multiply_add<3, 5, 7>();
  }
  if (whole) return each([&](auto t, int i, int j) { amx::store<t()>(s.c[row + i] + j, s.c.stride); });
  alignas(64) float sums[32 * 32];
  each([&](auto t, int i, int j) { amx::store<t()>(sums + i * 32 + j, 32); });
  finish_part(s, row, Tall ? 32 : 16, sums, 32);
}

template <bool Wide>
FS_NOINLINE void tiles(const Strip s) {
  Index row = 0;
  for (; row + 16 < s.c.rows; row += 32) tile<true, Wide>(s, row);
  if (row < s.c.rows) tile<false, Wide>(s, row);
}

FS_INLINE void multiply_strip(const Strip& s) { s.c.cols > 16 ? tiles<true>(s) : tiles<false>(s); }

}  // namespace fs
