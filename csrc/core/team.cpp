#include "team.h"

#include <atomic>
#include <new>

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace fs {

namespace {

// Softmax makes denormal numbers, which some x86 cores handle a hundred times slower.
struct FlushDenormals {
#ifdef __SSE2__
  const unsigned before = _mm_getcsr();
  FlushDenormals() { _mm_setcsr(before | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(before); }
#endif
};

Index affordable_copies(const Tensor& sum) {
  constexpr Index kMostFloats = Index(1) << 29;
  return std::max<Index>(2, kMostFloats / std::max<Index>(1, sum.size[0] * sum.size[1] * sum.size[2]));
}

// How far a worker has come in its range of tasks, on a cache line of its own.
struct alignas(64) Cursor {
  static constexpr Index kNotStarted = std::numeric_limits<Index>::max() / 2;
  std::atomic<Index> next{kNotStarted};
};

}  // namespace

Team::Team(const Call& call, Index most_tasks, const Tensor& largest_sum)
    : call_(call), workers_(std::max<Index>(1, std::min({call.threads, most_tasks, affordable_copies(largest_sum)}))) {}

Sum Team::sum(Index rows, Index cols) {
  return sums_.emplace_back(Sum{shared_.matrix(workers_ * rows, cols), rows}, Tensor{}).first;
}

Sum Team::sum(const Tensor& grad) {
  if (!grad) return {};
  const Sum made = sum(grad.size[0] * grad.size[1], grad.size[2]);
  sums_.back().second = grad;
  return made;
}

void Team::on_every_worker(const std::function<void(Index)>& body) {
  struct Context {
    const std::function<void(Index)>& body;
    std::atomic<bool> out_of_memory{false};
  } context{body};
  const Call::Range range = [](int64_t begin, int64_t end, void* opaque) {
    Context& context = *static_cast<Context*>(opaque);
    [[maybe_unused]] FlushDenormals flush;
    const Multiplier multiplier;
    try {
      for (Index worker = begin; worker < end; ++worker) context.body(worker);
    } catch (const std::bad_alloc&) {
      context.out_of_memory = true;
    }
  };
  require(call_.parallel_for(0, workers_, 1, range, &context) == 0, "torch could not start its threads");
  if (context.out_of_memory) throw std::bad_alloc();
}

void Team::each(Index tasks, const Body& body) {
  if (!started_ && !(jobs_.empty() && sums_.empty())) {
    on_every_worker([&](Index worker) {
      for (size_t i = worker; i < jobs_.size(); i += workers_) jobs_[i]();
      for (const auto& [sum, grad] : sums_) fill(sum.copies.slice({worker * sum.rows, sum.rows}), 0);
    });
  }
  started_ = true;

  // Neighbouring tasks touch neighbouring memory, so each worker has a range. With no sums to keep in order, one that
  // is done helps those that are slower.
  const Split ranges{tasks, workers_};
  std::vector<Cursor> cursors(workers_);
  on_every_worker([&](Index worker) {
    cursors[worker].next = ranges[worker].first;
    for (Index turn = 0; turn < (sums_.empty() ? workers_ : 1); ++turn) {
      const Index owner = (worker + turn) % workers_, end = ranges[owner].end();
      std::atomic<Index>& next = cursors[owner].next;
      for (Index index; next < end && (index = next++) < end;) {
        Scratch scratch;
        body({index, worker, scratch});
      }
    }
  });
}

void Team::finish() {
  if (sums_.empty()) return;
  on_every_worker([&](Index worker) {
    for (const auto& [sum, grad] : sums_) {
      const Matrix& copies = sum.copies;
      const Range rows = Split{sum.rows, workers_}[worker];
      for (Index row = rows.first; row < rows.end(); ++row) {
        for (Index other = 1; other < workers_; ++other) add(copies[other * sum.rows + row], copies.cols, copies[row]);
        if (grad) grad.write(grad.offset(row / grad.size[1], row % grad.size[1]), copies.cols, copies[row]);
      }
    }
  });
  sums_.clear();
}

void Crew::each(Index tasks, const Body& body) const {
  if (team_) return team_->each(tasks, body);
  for (Index index = 0; index < tasks; ++index) {
    Scratch inner;
    body({index, task_->worker, inner});
  }
}

}  // namespace fs
