#include "scratch.h"

#include <cstdlib>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fs {

namespace {

constexpr size_t kAlignment = 64;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMostKept = 0;  // Every buffer is then an allocation of its own, with guards around it.
#else
constexpr size_t kMostKept = 64 << 20;
#endif

char* allocate(size_t bytes) {
  void* data = nullptr;
  if (posix_memalign(&data, kAlignment, bytes)) throw std::bad_alloc();
  prefer_huge_pages(data, bytes);
  return static_cast<char*>(data);
}

}  // namespace

// A stack in one block. What does not fit is allocated apart, and the block grows before the next call.
struct Arena {
  char* block = nullptr;
  size_t capacity = 0, used = 0, wanted = 0;
  std::vector<char*> spilled;
  ~Arena() { std::free(block); }
};

static thread_local Arena arena;

Scratch::Scratch() : arena_(arena), used_(arena_.used), spilled_(arena_.spilled.size()) {
  if (used_ == 0 && arena_.wanted > arena_.capacity) {
    char* larger = allocate(arena_.wanted);
    std::free(arena_.block);
    arena_.block = larger;
    arena_.capacity = arena_.wanted;
  }
}

Scratch::~Scratch() {
  for (; arena_.spilled.size() > spilled_; arena_.spilled.pop_back()) std::free(arena_.spilled.back());
  arena_.used = used_;
}

float* Scratch::floats(Index count) {
  const size_t bytes = std::max<Index>(count, 1) * sizeof(float), start = arena_.used;
  arena_.used += round_up(bytes, kAlignment);
  if (arena_.used <= arena_.capacity) return reinterpret_cast<float*>(arena_.block + start);
  arena_.wanted = std::max(arena_.wanted, std::min(arena_.used, kMostKept));
  char*& slot = arena_.spilled.emplace_back(nullptr);
  slot = allocate(bytes);
  return reinterpret_cast<float*>(slot);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t start = reinterpret_cast<uintptr_t>(data);
  const uintptr_t first = round_up(start, kHugePage), last = (start + bytes) / kHugePage * kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

}  // namespace fs
