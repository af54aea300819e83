// Faults in the pages of a tensor that has just been allocated, which can cost more than the kernel that fills it.
// Left to that kernel, several threads would meet on one huge page, and the system would clear a copy for each.
#include "../core/entry.h"

namespace fs::touch {

struct Arguments {
  Call call;
  char* data;
  Index bytes;
};

void run(const Arguments& a) {
  prefer_huge_pages(a.data, a.bytes);
  const Index pages = a.bytes / kHugePage;
  Team(a.call, pages).run(pages, [&](const Task& task) { a.data[task.index * kHugePage] = 0; });
}

}  // namespace fs::touch

FS_KERNEL(touch)
