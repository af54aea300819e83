// Working memory that a thread keeps from call to call, since fresh pages cost more than the arithmetic done in them.
#pragma once

#include "matrix.h"

namespace fs {

struct Arena;

// Memory from this thread's arena, given back when the object goes. Only the innermost one alive may allocate.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;

  float* floats(Index count);

  // Rows lie an odd number of cache lines apart, so that a column does not fall into one cache set. A whole
  // vector can be read from any element.
  Matrix matrix(Index rows, Index cols) {
    const Index stride = (ceil_div(cols, 16) | 1) * 16;
    return {floats(rows * stride + kLanes), rows, cols, stride};
  }

 private:
  Arena& arena_;
  size_t used_, spilled_;
};

constexpr Index kHugePage = 2 << 20;

// Asks for huge pages under memory that has not been touched yet: far fewer faults. It is only a hint.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace fs
