// Interposes the C library's clock, sleeps and calls that change files. Outside a simulated process
// each one is the plain system call.

#include <fcntl.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <ctime>

#include "tests/simulation/environment/environment.h"

namespace gradshard::simulation {
namespace {

using namespace std::chrono_literals;

std::string_view get_filename(std::string_view path) { return path.substr(path.rfind('/') + 1); }

/// Lets simulated time pass, so that a fault can come between any two file operations. Then runs
/// `system_call`, and `update_disk` if that succeeds. In a killed process it only fails.
template <class Subject>
long run_file_operation(Event event, const char* name, const Subject& subject,
                        const auto& system_call, const auto& update_disk) {
  Process* process = Environment::get_current_process();
  if (process == nullptr) return system_call();
  Environment& environment = Environment::get_instance();
  if (!process->is_killed()) {
    environment.trace.record(event, "{} {}", name, subject);
    process->sleep(environment.random.draw_duration(event == Event::file_sync ? 2ms : 20us));
    if (process->is_killed()) environment.trace.record(Event::crash_in_file_operation);
  }
  if (process->is_killed()) {
    errno = EIO;
    return -1;
  }
  const long result = system_call();
  if (result >= 0) update_disk(environment.disk);
  return result;
}

/// Runs a `system_call` that needs disk space, unless the process's disk is full.
long allocate_space(const auto& system_call) {
  const Process* process = Environment::get_current_process();
  if (process == nullptr || Environment::get_instance().process_with_full_disk != process)
    return system_call();
  errno = ENOSPC;
  return -1;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the library's are reserved
// NOLINTBEGIN(bugprone-exception-escape): a violation aborts the run, and its seed is printed
extern "C" {

int clock_gettime(clockid_t clock, timespec* time) noexcept {
  if (clock != CLOCK_MONOTONIC || Environment::get_current_process() == nullptr)
    return syscall(SYS_clock_gettime, clock, time);
  const std::chrono::nanoseconds now = 1h + Environment::get_instance().scheduler.get_time();
  *time = {.tv_sec = now / 1s, .tv_nsec = (now % 1s).count()};
  return 0;
}

int nanosleep(const timespec* duration, timespec* remainder) {
  Process* process = Environment::get_current_process();
  if (process == nullptr) return syscall(SYS_nanosleep, duration, remainder);
  process->sleep(std::chrono::ceil<Duration>(duration->tv_sec * 1s + duration->tv_nsec * 1ns));
  return 0;
}

int sched_yield() noexcept {
  Process* process = Environment::get_current_process();
  if (process == nullptr) return syscall(SYS_sched_yield);
  process->sleep(10us);
  return 0;
}

int open(const char* path, int flags, ...) {  // NOLINT(modernize-avoid-variadic-functions)
  if ((flags & O_CREAT) == 0) return syscall(SYS_openat, AT_FDCWD, path, flags);
  va_list arguments;
  va_start(arguments, flags);
  const mode_t mode = va_arg(arguments, mode_t);
  va_end(arguments);
  bool is_new = false;
  return run_file_operation(
      Event::directory_change, "create", get_filename(path),
      [&] {
        is_new = access(path, F_OK) != 0;
        const auto open_file = [&] { return syscall(SYS_openat, AT_FDCWD, path, flags, mode); };
        return is_new ? allocate_space(open_file) : open_file();
      },
      [&](Disk& disk) {
        if (is_new) disk.record_creation(path);
      });
}

int mkdir(const char* path, mode_t mode) noexcept {
  return run_file_operation(
      Event::directory_change, "mkdir", get_filename(path),
      [&] { return syscall(SYS_mkdirat, AT_FDCWD, path, mode); },
      [&](Disk& disk) { disk.record_creation(path); });
}

int rename(const char* old_path, const char* new_path) noexcept {
  const bool is_rotation = get_filename(new_path) == "log" && access(new_path, F_OK) == 0;
  return run_file_operation(
      is_rotation ? Event::log_rotation : Event::directory_change, "rename to",
      get_filename(new_path),
      [&] { return syscall(SYS_renameat2, AT_FDCWD, old_path, AT_FDCWD, new_path, 0); },
      [&](Disk& disk) { disk.record_rename(old_path, new_path); });
}

int unlinkat(int directory_descriptor, const char* path, int flags) noexcept {
  return run_file_operation(
      Event::directory_change, "remove", get_filename(path),
      [&] { return syscall(SYS_unlinkat, directory_descriptor, path, flags); },
      [&](Disk& disk) { disk.record_removal(directory_descriptor, path); });
}

int unlink(const char* path) noexcept { return unlinkat(AT_FDCWD, path, 0); }
int rmdir(const char* path) noexcept { return unlinkat(AT_FDCWD, path, AT_REMOVEDIR); }

int remove(const char* path) noexcept {
  std::error_code ignored;
  return fs::is_directory(path, ignored) ? rmdir(path) : unlink(path);
}

ssize_t pwrite(int descriptor, const void* bytes, size_t size, off_t offset) {
  return run_file_operation(
      Event::file_write, "at offset", offset,
      [&] { return syscall(SYS_pwrite64, descriptor, bytes, size, offset); },
      [&](Disk& disk) {
        disk.record_write(descriptor, offset, {static_cast<const char*>(bytes), size});
      });
}

int ftruncate(int descriptor, off_t size) noexcept {
  return run_file_operation(
      Event::file_write, "truncate to", size,
      [&] { return syscall(SYS_ftruncate, descriptor, size); },
      [&](Disk& disk) { disk.record_truncation(descriptor, size); });
}

int posix_fallocate(int descriptor, off_t offset, off_t size) {
  const long result = run_file_operation(
      Event::file_write, "allocate to", offset + size,
      [&] {
        return allocate_space([&] { return syscall(SYS_fallocate, descriptor, 0, offset, size); });
      },
      [&](Disk& disk) { disk.record_truncation(descriptor, lseek(descriptor, 0, SEEK_END)); });
  return result < 0 ? errno : 0;
}

// Nothing is ever synced to a real disk.

int fsync(int descriptor) {
  return run_file_operation(
      Event::file_sync, "", "", [] { return 0; },
      [&](Disk& disk) { disk.record_sync(descriptor); });
}

int fdatasync(int descriptor) { return fsync(descriptor); }
int sync_file_range(int /*descriptor*/, off64_t /*offset*/, off64_t /*size*/, unsigned /*flags*/) {
  return 0;
}
}
// NOLINTEND(bugprone-exception-escape)
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace gradshard::simulation
