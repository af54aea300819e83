// One call's work, shared out over torch's own threads.
#pragma once

#include <functional>
#include <vector>

#include "../gemm/gemm.h"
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
  Matrix of(const Task& task) const { return copies.slice({task.worker * rows, rows}); }
};

using Body = std::function<void(const Task&)>;

// A kernel first says what it needs prepared and summed, then runs its tasks. Results are the same bit for bit at one
// thread count: where there are sums, each worker takes a fixed range of tasks, and the copies are added in order.
class Team {
 public:
  // No round will have more than `most_tasks`. Fewer workers are used if copies of `largest_sum` would be too large.
  Team(const Call& call, Index most_tasks, const Tensor& largest_sum = {});

  bool backward() const { return call_.backward; }
  Index workers() const { return workers_; }
  Scratch& shared() { return shared_; }

  // A job that some worker does before the first round.
  void prepare(std::function<void()> job) { jobs_.push_back(std::move(job)); }

  // A sum that `finish` writes to `grad`, with its first two axes as rows.
  Sum sum(const Tensor& grad);

  // A sum that `finish` leaves in the first worker's copy.
  Sum sum(Index rows, Index cols);

  // One round of tasks, which all end before it returns.
  void each(Index tasks, const Body& body);
  void finish();

  void run(Index tasks, const Body& body) {
    each(tasks, body);
    finish();
  }

 private:
  void on_every_worker(const std::function<void(Index worker)>& body);

  const Call& call_;
  const Index workers_;
  bool started_ = false;
  Scratch shared_;
  std::vector<std::function<void()>> jobs_;
  std::vector<std::pair<Sum, Tensor>> sums_;
};

// Those who take one job through its stages: a single worker inside a task of its own, or the whole team.
class Crew {
 public:
  explicit Crew(const Task& task) : scratch(task.scratch), task_(&task) {}
  explicit Crew(Team& team) : scratch(team.shared()), team_(&team) {}

  Index size() const { return team_ ? team_->workers() : 1; }
  void each(Index tasks, const Body& body) const;

  Scratch& scratch;  // For what one stage leaves to the next.

 private:
  const Task* task_ = nullptr;
  Team* team_ = nullptr;
};

}  // namespace fs
