#pragma once

#include <optional>

#include "core/io/file.h"

namespace gradshard::detail {

/// Maps a client's checkpoint paths to directories. Without a root, paths are used unchanged. A
/// service sets a root, and accepts only names that cannot escape it.
class CheckpointPathResolver {
 public:
  CheckpointPathResolver() = default;
  explicit CheckpointPathResolver(const Path& root) : root_(std::filesystem::absolute(root)) {}

  bool has_root() const { return root_.has_value(); }
  /// With `allow_series_entry`, `client_path` may also have the form "series/entry".
  Path resolve_directory(const Path& client_path, bool allow_series_entry = true) const;
  /// The inverse of `resolve_directory`. It also accepts a subdirectory of a resolved directory.
  Path get_client_path(const Path& directory) const;

 private:
  std::optional<Path> root_;
};

}  // namespace gradshard::detail
