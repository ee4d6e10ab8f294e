#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "core/base/function_ref.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {

using Path = std::filesystem::path;

/// Throws a FileError that starts with `path`.
template <class... Args>
[[noreturn]] void throw_file_error(const Path& path, fmt::format_string<Args...> format,
                                   Args&&... args) {
  throw_error<FileError>("{}: {}", path.string(), fmt::format(format, std::forward<Args>(args)...));
}

/// An open regular file. Every failure throws a FileError with the path and the cause. Reads and
/// writes are thread-safe.
class File {
 public:
  static constexpr int kSharedMode = 0666;
  static constexpr int kPrivateMode = 0600;

  static File open(const Path& path);
  static File open_read_write(const Path& path);
  /// The file must not exist.
  static File create(const Path& path, int mode = kSharedMode);
  /// The lock is held until the file is closed, and never by a forked child. Throws, naming
  /// `lock_owner`, if it is already held.
  static File lock(const Path& path, std::string_view lock_owner);

  File(File&& other) noexcept;
  File& operator=(File&&) = delete;
  ~File();

  const Path& get_path() const { return path_; }
  std::int64_t size() const;

  /// Throws if the file ends before `offset + byte_count`.
  void read(std::int64_t offset, void* destination, std::int64_t byte_count) const;
  std::string read_text(std::int64_t offset, std::int64_t byte_count) const;
  void write(std::int64_t offset, const void* source, std::int64_t byte_count) const;
  void write_text(std::int64_t offset, std::string_view text) const;
  /// Starts writeback of the range, and waits for writeback of the bytes before `flushed_offset`.
  /// This shortens a later `sync`, but guarantees no durability.
  void start_writeback(std::int64_t offset, std::int64_t byte_count,
                       std::int64_t flushed_offset) const;
  /// Reserves disk space for the range, and extends the file with zeros to include it. After a
  /// failure, the file may have been extended partially.
  void allocate(std::int64_t offset, std::int64_t byte_count) const;
  void truncate(std::int64_t size) const;
  /// Returns once all written data would survive a power failure.
  void sync() const;

 private:
  friend void sync_directory(const Path& directory);

  File(Path path, int flags, int mode = kSharedMode);

  Path path_;
  int descriptor_;
  bool is_lock_ = false;
};

/// Makes the entries of `directory` survive a power failure.
void sync_directory(const Path& directory);

/// Creates `directory` and its missing parents, so that they survive a power failure.
void create_synced_directories(const Path& directory);
/// Likewise, with mode 0700. An existing directory keeps its mode.
void create_private_directory(const Path& directory);

/// Calls `write` on a temporary file beside `path`, syncs it, calls `publish` to link or rename it
/// to `path`, and syncs the directory. The temporary path is removed even after a failure.
void publish_file(const Path& path, int mode, FunctionRef<void(const File&)> write,
                  FunctionRef<void(const Path& temporary_path)> publish);

/// Calls `write` on a new file, which atomically replaces `path`. After a failure or a crash,
/// `path` has either its old contents or the complete new ones. An existing file keeps its mode.
void replace_file(const Path& path, FunctionRef<void(const File&)> write,
                  int mode = File::kSharedMode);

}  // namespace gradshard::detail
