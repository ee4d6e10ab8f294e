#include "core/io/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/io/fork.h"
#include "core/io/random.h"

namespace gradshard::detail {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void throw_errno_error(const Path& path, const char* operation) {
  throw_file_error(path, "cannot {}: {}", operation, std::generic_category().message(errno));
}

struct stat get_file_status(int descriptor, const Path& path) {
  struct stat status{};
  if (fstat(descriptor, &status) != 0) throw_errno_error(path, "stat");
  return status;
}

}  // namespace

File::File(Path path, int flags, int mode)
    : path_(std::move(path)), descriptor_(::open(path_.c_str(), flags | O_CLOEXEC, mode)) {
  if (descriptor_ < 0) throw_errno_error(path_, (flags & O_CREAT) != 0 ? "create" : "open");
}

File File::open(const Path& path) {
  File file(path, O_RDONLY | O_NONBLOCK);  // Opening a FIFO would block.
  if (!S_ISREG(get_file_status(file.descriptor_, path).st_mode))
    throw_file_error(path, "not a regular file");
  posix_fadvise(file.descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);  // Increases read-ahead.
  return file;
}

File File::open_read_write(const Path& path) { return {path, O_RDWR}; }

File File::create(const Path& path, int mode) { return {path, O_RDWR | O_CREAT | O_EXCL, mode}; }

File File::lock(const Path& path, std::string_view lock_owner) {
  File file(path, O_RDWR | O_CREAT);
  // Another thread may have forked since, so the lock is taken on a new open file description.
  ForkHandler::get_instance().open_descriptor([&] {
    File reopened(path, O_RDWR);
    std::swap(file.descriptor_, reopened.descriptor_);
    return file.descriptor_;
  });
  file.is_lock_ = true;
  // Some shared file systems have no locks, which must not stop a save.
  if (flock(file.descriptor_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw_file_error(path, "{} holds this lock", lock_owner);
  }
  return file;
}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      is_lock_(std::exchange(other.is_lock_, false)) {}

File::~File() {
  if (is_lock_) {
    ForkHandler::get_instance().close_descriptor(descriptor_, [&] { close(descriptor_); });
  } else if (descriptor_ >= 0) {
    close(descriptor_);
  }
}

std::int64_t File::size() const { return get_file_status(descriptor_, path_).st_size; }

void File::read(std::int64_t offset, void* destination, std::int64_t byte_count) const {
  // A read larger than the kernel's read-ahead window leaves the disk idle until the next read.
  constexpr std::int64_t kMaxReadBytes = 256 << 10;
  for (std::int64_t done_bytes = 0; done_bytes < byte_count;) {
    const ssize_t count = TEMP_FAILURE_RETRY(
        pread(descriptor_, static_cast<char*>(destination) + done_bytes,
              std::min(byte_count - done_bytes, kMaxReadBytes), offset + done_bytes));
    if (count < 0) throw_errno_error(path_, "read");
    if (count == 0)
      throw_file_error(path_, "truncated file: it has {} bytes, expected at least {}", size(),
                       offset + byte_count);
    done_bytes += count;
  }
}

std::string File::read_text(std::int64_t offset, std::int64_t byte_count) const {
  std::string text(byte_count, 0);
  read(offset, text.data(), byte_count);
  return text;
}

void File::write(std::int64_t offset, const void* source, std::int64_t byte_count) const {
  for (std::int64_t done_bytes = 0; done_bytes < byte_count;) {
    const ssize_t count =
        TEMP_FAILURE_RETRY(pwrite(descriptor_, static_cast<const char*>(source) + done_bytes,
                                  byte_count - done_bytes, offset + done_bytes));
    if (count < 0) throw_errno_error(path_, "write");
    done_bytes += count;
  }
}

void File::write_text(std::int64_t offset, std::string_view text) const {
  write(offset, text.data(), std::ssize(text));
}

void File::start_writeback(std::int64_t offset, std::int64_t byte_count,
                           std::int64_t flushed_offset) const {
  const auto write_range = [this](std::int64_t first, std::int64_t count, unsigned flags) {
    // An error is reported once, so `sync` would not repeat it.
    if (count > 0 && sync_file_range(descriptor_, first, count, flags) != 0 && errno != ENOSYS &&
        errno != EOPNOTSUPP) {
      throw_errno_error(path_, "write");
    }
  };
  write_range(offset, byte_count, SYNC_FILE_RANGE_WRITE);
  write_range(0, flushed_offset, SYNC_FILE_RANGE_WAIT_BEFORE);
}

void File::allocate(std::int64_t offset, std::int64_t byte_count) const {
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, offset, byte_count);
  if (error != 0)
    throw_file_error(path_, "cannot allocate {} bytes: {}", byte_count,
                     std::generic_category().message(error));
}

void File::truncate(std::int64_t size) const {
  if (ftruncate(descriptor_, size) != 0) throw_errno_error(path_, "truncate");
}

void File::sync() const {
  if (fsync(descriptor_) != 0) throw_errno_error(path_, "sync");
}

void sync_directory(const Path& directory) { File(directory, O_RDONLY | O_DIRECTORY).sync(); }

void create_synced_directories(const Path& directory) {
  std::error_code error;
  if (fs::is_directory(directory, error)) {
    // The process that created it may have been killed before it synced the parent.
    if (access((directory / "..").c_str(), R_OK | W_OK) == 0) sync_directory(directory / "..");
    return;
  }
  const Path parent =
      (directory.has_filename() ? directory : directory.parent_path()).parent_path();
  if (!parent.empty()) create_synced_directories(parent);
  fs::create_directory(directory, error);
  if (error) throw_file_error(directory, "cannot create the directory: {}", error.message());
  sync_directory(parent.empty() ? "." : parent);
}

void create_private_directory(const Path& directory) {
  std::error_code error;
  const bool is_new = !fs::is_directory(directory, error);
  create_synced_directories(directory);
  if (is_new && chmod(directory.c_str(), S_IRWXU) != 0)
    throw_errno_error(directory, "set mode 0700");
}

void publish_file(const Path& path, int mode, FunctionRef<void(const File&)> write,
                  FunctionRef<void(const Path&)> publish) {
  const File temporary_file =
      File::create(Path(path) += ".partial-" + generate_unique_name(), mode);
  std::error_code ignored;
  try {
    write(temporary_file);
    temporary_file.sync();
    publish(temporary_file.get_path());
  } catch (...) {
    fs::remove(temporary_file.get_path(), ignored);
    throw;
  }
  fs::remove(temporary_file.get_path(), ignored);
  sync_directory(path.parent_path());
}

void replace_file(const Path& path, FunctionRef<void(const File&)> write, int mode) {
  std::error_code error;
  const Path target = fs::weakly_canonical(fs::absolute(path, error), error);
  if (error) throw_file_error(path, "cannot write: {}", error.message());
  const fs::file_status old_status = fs::status(target, error);
  if (fs::exists(old_status) && !fs::is_regular_file(old_status))
    throw_file_error(path, "not a regular file");
  const auto write_with_permissions = [&](const File& temporary_file) {
    if (fs::exists(old_status))
      fs::permissions(temporary_file.get_path(), old_status.permissions(), error);
    write(temporary_file);
  };
  publish_file(target, mode, write_with_permissions, [&](const Path& temporary_path) {
    if (rename(temporary_path.c_str(), target.c_str()) != 0) throw_errno_error(path, "replace");
  });
}

}  // namespace gradshard::detail
