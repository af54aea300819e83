// Runs the kernels of one build for remote.py, in a process that may be another CPU's: `server LIBRARY`.
//
// A message is a 64-bit length and that many bytes. The server first sends the build's CPU level and the result of its
// self-test. A request is four messages: the kernel's name, its arguments, the places in those that hold an offset
// into the memory, and the memory. The reply is two: what went wrong, if anything, and the memory.
#include <dlfcn.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

namespace {

template <class T>
std::vector<T> receive() {
  uint64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(0);
  std::vector<T> items(bytes / sizeof(T));
  if (std::fread(items.data(), 1, bytes, stdin) != bytes) std::exit(1);
  return items;
}

void send(const void* data, uint64_t bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  std::fwrite(data, 1, bytes, stdout);
  std::fflush(stdout);
}

int32_t one_after_another(int64_t begin, int64_t end, int64_t, void (*body)(int64_t, int64_t, void*), void* context) {
  body(begin, end, context);
  return 0;
}

}  // namespace

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const auto find = [&](const std::string& name) { return dlsym(library, ("foldspeed_" + name).c_str()); };
  const int level = reinterpret_cast<int (*)(int)>(find("cpu_level"))(9);
  const char greeting[] = {char(level), char(reinterpret_cast<int (*)()>(find("self_test"))())};
  send(greeting, sizeof greeting);
  while (true) {
    const auto name = receive<char>();
    auto arguments = receive<uint64_t>();
    const auto places = receive<uint64_t>();
    auto memory = receive<char>();
    arguments[0] = reinterpret_cast<uint64_t>(one_after_another);
    for (const uint64_t place : places) arguments[place] += reinterpret_cast<uint64_t>(memory.data());
    const auto kernel = reinterpret_cast<const char* (*)(const void*, int64_t)>(find({name.begin(), name.end()}));
    const char* problem = kernel(arguments.data(), arguments.size() * sizeof(uint64_t));
    send(problem ? problem : "", problem ? std::strlen(problem) : 0);
    send(memory.data(), memory.size());
  }
}
