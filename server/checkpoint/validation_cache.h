#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/io/file.h"

namespace gradshard::detail {

/// Validates the manifests and file headers of checkpoints, but not their rows. It reads a valid
/// checkpoint again only if one of its files has changed.
class ValidationCache {
 public:
  /// Returns the checkpoint's `Manifest::data_directory`, or nothing if it is not valid.
  std::optional<std::string> validate_checkpoint(const Path& directory);
  void remove_checkpoint(const Path& directory) { entries_.erase(directory.native()); }

 private:
  struct FileVersion {
    static FileVersion read(std::string path);
    bool operator==(const FileVersion&) const = default;

    std::string path;
    std::array<std::int64_t, 4> status;  ///< The inode, the size and the time of the last change.
  };
  struct Entry {
    std::string data_directory;
    std::vector<FileVersion> files;
  };

  std::map<std::string, Entry> entries_;  // By directory.
};

}  // namespace gradshard::detail
