// One call's work, shared out over torch's own threads.
#pragma once

#include <functional>
#include <vector>

#include "gemm.h"
#include "tensor.h"

namespace fs {

// What the caller says about the call as a whole.
struct Call {
  using Range = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Range body, void* context);
  Index threads;
  Index backward;
};

struct Task {
  Index index, worker;
  Scratch& scratch;  // Emptied after each task.
};

// A gradient that many tasks add to. Each worker has a copy of its own. It is false if nobody wants the gradient.
struct Sum {
  Matrix copies;
  Index rows = 0;

  explicit operator bool() const { return bool(copies); }
  Matrix of(const Task& task) const { return copies.slice(task.worker * rows, rows); }
};

// A kernel first says what it needs packed and summed, then runs its tasks. Results are the same bit for bit at one
// thread count: where there are sums, each worker takes a fixed range of tasks, and the copies are added in order.
class Team {
 public:
  // Fewer workers are used if their copies of `largest_sum` would take too much memory.
  Team(const Call& call, Index tasks, const Tensor& largest_sum = {});

  bool backward() const { return call_.backward; }
  Scratch& shared() { return shared_; }

  // Fills `packed` before the tasks start.
  void pack(View b, Packed& packed);

  // A sum that is written to `grad` when the tasks end, with its first two axes as rows.
  Sum sum(const Tensor& grad);

  void run(const std::function<void(const Task&)>& body);

 private:
  void on_every_worker(const std::function<void(Index worker)>& body);

  const Call& call_;
  const Index tasks_, workers_;
  Scratch shared_;
  std::vector<std::pair<View, Packed*>> packs_;
  std::vector<std::pair<Sum, const Tensor*>> sums_;
};

}  // namespace fs
