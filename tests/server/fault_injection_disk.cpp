#include "tests/server/fault_injection_disk.h"

#include <sys/syscall.h>

#include <mutex>

using gradshard::system_call_hook;
using gradshard::SystemCall;

namespace {

std::mutex mutex;
thread_local bool is_in_hook = false;

template <class... Arguments>
long intercept_call(const SystemCall& call, long syscall_number, Arguments... arguments) {
  if (system_call_hook && !is_in_hook) {
    const std::scoped_lock lock(mutex);
    is_in_hook = true;
    const int error = system_call_hook(call);
    is_in_hook = false;
    if (error != 0) {
      errno = error;
      return -1;
    }
  }
  return syscall(syscall_number, arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): libc's names are reserved
extern "C" {
ssize_t pwrite(int descriptor, const void* bytes, size_t count, off_t offset) {
  return intercept_call({"pwrite", descriptor}, SYS_pwrite64, descriptor, bytes, count, offset);
}
int posix_fallocate(int descriptor, off_t offset, off_t count) {
  return intercept_call({"fallocate"}, SYS_fallocate, descriptor, 0, offset, count) < 0 ? errno : 0;
}
int fsync(int descriptor) { return intercept_call({"fsync", descriptor}, SYS_fsync, descriptor); }
int mkdir(const char* path, mode_t mode) noexcept {
  return intercept_call({"mkdir"}, SYS_mkdirat, AT_FDCWD, path, mode);
}
int rename(const char* old_path, const char* new_path) noexcept {
  return intercept_call({"rename"}, SYS_renameat2, AT_FDCWD, old_path, AT_FDCWD, new_path, 0);
}
int unlinkat(int directory, const char* path, int flags) noexcept {
  return intercept_call({"remove"}, SYS_unlinkat, directory, path, flags);
}
int remove(const char* path) noexcept {
  return unlinkat(AT_FDCWD, path, std::filesystem::is_directory(path) ? AT_REMOVEDIR : 0);
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
