// For instruction sets with no masked loads and stores.
#pragma once

namespace fs {

// The first lanes of a vector. Memory past them is never touched.
struct First {
  int count;
  explicit First(int count) : count(count) {}
  FS_NOINLINE Vec load(const float* from) const {
    Vec v{};
    std::memcpy(&v, from, count * sizeof(float));
    return v;
  }
  FS_NOINLINE void store(float* to, Vec v) const { std::memcpy(to, &v, count * sizeof(float)); }
  FS_NOINLINE Vec select(Vec inside, Vec outside) const {
    std::memcpy(&outside, &inside, count * sizeof(float));
    return outside;
  }
};

}  // namespace fs
