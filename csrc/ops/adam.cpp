// One Adam step on many tensors. Each element is unscaled, updated and cast back while it is in a register.
#include <cmath>

#include "../core/entry.h"

namespace fs::adam {

// `weights` and `gradient` are bfloat16 if `master` is not `weights` itself. The caller has checked the lengths.
struct Entry {
  void* weights;
  const void* gradient;
  float *master, *first, *second, *step;
  Index size;
};

struct Arguments {
  Call call;
  const Entry* entries;
  Index count;
  double rate, beta1, beta2, eps, decoupled_decay, coupled_decay, factor;
};

constexpr Index kTask = 1 << 15;

struct Piece {
  const Entry* entry;
  Index start;
};

FS_INLINE Vec root(Vec v) {
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
}

template <class T>
void update(const Arguments& a, const Entry& e, Index start) {
  const float stride = -a.rate / (1 - std::pow(a.beta1, *e.step));
  const float correction = std::sqrt(1 - std::pow(a.beta2, *e.step));
  const float new1 = 1 - a.beta1, new2 = 1 - a.beta2, beta2 = a.beta2, eps = a.eps, factor = a.factor;
  const float kept = 1 - a.rate * a.decoupled_decay, coupled = a.coupled_decay;
  T* weights = static_cast<T*>(e.weights) + start;
  const T* gradient = static_cast<const T*>(e.gradient) + start;
  float *master = e.master + start, *first = e.first + start, *second = e.second + start;
  each_vector(std::min(kTask, e.size - start), [&](auto at) {
    Vec before = at.get(master);
    // A weight that is not its master rounded has been changed by somebody else, perhaps behind torch's back.
    if constexpr (sizeof(T) == 2) {
      before = Vec(round_to_bf16(before) & 0xffff0000u) == at.get(weights) ? before : at.get(weights);
    }
    const Vec g = at.get(gradient) * factor + before * coupled;
    const Vec m = at.get(first) + (g - at.get(first)) * new1, v = at.get(second) * beta2 + g * g * new2;
    const volatile Vec decayed = before * kept;  // Rounded by itself, as torch's is, or the two would drift apart.
    const Vec after = decayed + stride * m / (root(v) / correction + eps);
    at.set(first, m), at.set(second, v), at.set(master, after);
    if constexpr (sizeof(T) == 2) at.set(weights, after);
  });
}

void run(const Arguments& a) {
  std::vector<Piece> pieces;
  std::vector<Index> tasks{0};  // Where each begins among the pieces.
  Index filled = 0;
  for (const Entry* e = a.entries; e != a.entries + a.count; ++e) {
    *e->step += 1;
    for (Index start = 0; start < e->size; start += kTask) {
      if (filled >= kTask) tasks.push_back(pieces.size()), filled = 0;
      pieces.push_back({e, start});
      filled += std::min(kTask, e->size - start);
    }
  }
  const Index count = tasks.size();
  tasks.push_back(pieces.size());
  Team(a.call, count).run(count, [&](const Task& task) {
    for (Index i = tasks[task.index]; i < tasks[task.index + 1]; ++i) {
      const Entry& e = *pieces[i].entry;
      (e.master == e.weights ? update<float> : update<Bf16>)(a, e, pieces[i].start);
    }
  });
}

}  // namespace fs::adam

FS_KERNEL(adam)
