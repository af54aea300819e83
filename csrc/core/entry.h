// The C interface. Each kernel takes one struct of 8-byte fields, and returns null or what went wrong.
#pragma once

#include <new>

#include "team.h"

#define FS_EXPORT extern "C" __attribute__((visibility("default")))

namespace fs {

template <class Arguments>
const char* enter(void (*kernel)(const Arguments&), const void* bytes, Index size) noexcept {
  if (size != sizeof(Arguments)) return "the kernels were built from another version of foldspeed; install it again";
  Arguments arguments;
  std::memcpy(&arguments, bytes, sizeof arguments);
  try {
    kernel(arguments);
  } catch (const BadArgument& error) {
    return error.message;
  } catch (const std::bad_alloc&) {
    return "out of memory";
  }
  return nullptr;
}

}  // namespace fs

#define FS_KERNEL(name)                                                     \
  FS_EXPORT const char* foldspeed_##name(const void* bytes, int64_t size) { \
    return fs::enter(fs::name::run, bytes, size);                           \
  }
