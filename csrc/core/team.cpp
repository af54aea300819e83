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

}  // namespace

Team::Team(const Call& call, Index tasks, const Tensor& largest_sum)
    : call_(call),
      tasks_(tasks),
      workers_(std::max<Index>(1, std::min({call.threads, tasks, affordable_copies(largest_sum)}))) {}

void Team::pack(View b, Packed& packed) {
  packed = Packed(shared_, b.rows, b.cols);
  packs_.emplace_back(b, &packed);
}

Sum Team::sum(const Tensor& grad) {
  if (!grad) return {};
  const Index rows = grad.size[0] * grad.size[1];
  return sums_.emplace_back(Sum{shared_.matrix(workers_ * rows, grad.size[2]), rows}, &grad).first;
}

void Team::on_every_worker(const std::function<void(Index)>& body) {
  struct Context {
    const std::function<void(Index)>& body;
    std::atomic<bool> out_of_memory{false};
  } context{body};
  const Call::Range range = [](int64_t begin, int64_t end, void* opaque) {
    Context& context = *static_cast<Context*>(opaque);
    [[maybe_unused]] FlushDenormals flush;
    try {
      for (Index worker = begin; worker < end; ++worker) context.body(worker);
    } catch (const std::bad_alloc&) {
      context.out_of_memory = true;
    }
  };
  require(call_.parallel_for(0, workers_, 1, range, &context) == 0, "torch could not start its threads");
  if (context.out_of_memory) throw std::bad_alloc();
}

void Team::run(const std::function<void(const Task&)>& body) {
  if (!packs_.empty()) {
    on_every_worker([&](Index worker) {
      for (size_t i = worker; i < packs_.size(); i += workers_) packs_[i].second->pack(packs_[i].first);
    });
  }

  std::atomic<Index> next{0};
  on_every_worker([&](Index worker) {
    const auto perform = [&](Index index) {
      Scratch scratch;
      body({index, worker, scratch});
    };
    for (const auto& [sum, grad] : sums_)
      std::memset(sum.copies[worker * sum.rows], 0, sum.rows * sum.copies.stride * sizeof(float));
    if (sums_.empty()) {
      for (Index index; (index = next++) < tasks_;) perform(index);
    } else {
      for (Index index = tasks_ * worker / workers_; index < tasks_ * (worker + 1) / workers_; ++index) perform(index);
    }
  });

  if (sums_.empty()) return;
  on_every_worker([&](Index worker) {
    for (const auto& [sum, grad] : sums_) {
      const Matrix& copies = sum.copies;
      for (Index row = sum.rows * worker / workers_; row < sum.rows * (worker + 1) / workers_; ++row) {
        for (Index other = 1; other < workers_; ++other) add(copies[other * sum.rows + row], copies.cols, copies[row]);
        grad->write(grad->offset(row / grad->size[1], row % grad->size[1]), copies.cols, copies[row]);
      }
    }
  });
}

}  // namespace fs
