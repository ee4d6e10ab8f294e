#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <functional>
#include <map>
#include <string_view>

#include "tests/support/programs.h"

// Replaces the libc functions that modify files, so its tests are a separate executable.

namespace gradshard {

namespace fs = std::filesystem;

struct SystemCall {
  std::string_view name;
  int descriptor = -1;
};

/// Runs before each call, and may fail it by returning an errno.
inline std::function<int(const SystemCall&)> system_call_hook;

/// Records the synced state of a directory tree, to simulate a power failure.
class FaultInjectionDisk {
 public:
  FaultInjectionDisk() = default;
  FaultInjectionDisk(const FaultInjectionDisk&) = delete;
  FaultInjectionDisk& operator=(const FaultInjectionDisk&) = delete;
  ~FaultInjectionDisk() {
    for (const auto& [inode, descriptor] : pinned_descriptors_) close(descriptor);
  }

  void record_sync(int descriptor) {
    const fs::path path = get_descriptor_path(descriptor);
    if (fs::is_directory(path)) {
      synced_listings_[pin_inode(path)] = list_directory(path);
    } else {
      synced_bytes_[pin_inode(path)] = read_file(path);
    }
  }

  /// Copies `source` to `destination` as a power failure could leave it. A file has only its synced
  /// bytes. A directory has its current entries if the bit for its depth is set in
  /// `persisted_depth_mask`, and otherwise its synced entries.
  void write_crash_state(const fs::path& source, const fs::path& destination,
                         unsigned persisted_depth_mask) {
    write_directory({pin_inode(source), true}, destination, persisted_depth_mask);
  }

 private:
  struct Node {
    ino_t inode = 0;
    bool is_directory = false;
  };
  using Listing = std::map<std::string, Node>;

  static fs::path get_descriptor_path(int descriptor) {
    return "/proc/self/fd/" + std::to_string(descriptor);
  }

  /// Keeps the file open, so that its inode number is not reused.
  ino_t pin_inode(const fs::path& path) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    struct stat status{};
    fstat(descriptor, &status);
    if (!pinned_descriptors_.emplace(status.st_ino, descriptor).second) close(descriptor);
    return status.st_ino;
  }

  Listing list_directory(const fs::path& directory) {
    Listing listing;
    std::error_code ignored_error;
    for (const auto& entry : fs::directory_iterator(directory, ignored_error)) {
      listing[entry.path().filename()] = {pin_inode(entry), entry.is_directory()};
    }
    return listing;
  }

  void write_directory(const Node& directory, const fs::path& destination,
                       unsigned persisted_depth_mask) {
    fs::create_directory(destination);
    for (const auto& [name, node] :
         (persisted_depth_mask & 1) != 0
             ? list_directory(get_descriptor_path(pinned_descriptors_.at(directory.inode)))
             : synced_listings_[directory.inode]) {
      if (node.is_directory) {
        write_directory(node, destination / name, persisted_depth_mask >> 1);
      } else {
        write_file(destination / name, synced_bytes_[node.inode]);
      }
    }
  }

  std::map<ino_t, Listing> synced_listings_;
  std::map<ino_t, std::string> synced_bytes_;
  std::map<ino_t, int> pinned_descriptors_;
};

/// Fails every call that needs space, starting at call number `first_failing_call`.
struct FullDisk {
  int first_failing_call = 0;
  int call_count = 0;
  int rename_count = 0;  ///< Counts only successful calls.

  int operator()(const SystemCall& call) {
    if (call.name == "remove") return 0;
    if (++call_count >= first_failing_call) return ENOSPC;
    if (call.name == "rename") ++rename_count;
    return 0;
  }
};

}  // namespace gradshard
