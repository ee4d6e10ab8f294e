#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/io/random.h"
#include "server/checkpoint/manifest.h"
#include "server/checkpoint/validation_cache.h"

// Creation, commit and cleanup of checkpoint directories and series. Cleanup removes only files
// whose names a save could have generated.

namespace gradshard::detail {

bool is_checkpoint(const Path& directory);

/// Whether `directory` has a readable manifest that references `data_directory`.
bool is_committed_data_directory(const Path& directory, std::string_view data_directory);

/// Returns the committed checkpoints, newest first. They are not validated.
std::vector<Path> list_series_checkpoints(const Path& series);

/// Returns the path that `pending_directory` has after its commit.
Path get_committed_directory(Path pending_directory);

/// A commit removes checkpoints that are older than the newest `keep_count` valid ones.
struct RetentionPolicy {
  int keep_count;
  /// The `Manifest::data_directory` of each checkpoint that failed to load.
  std::vector<std::string> corrupt_data_directories;
  ValidationCache* validation_cache;
};

/// A save in progress. It locks the directory, and creates a data directory for the shard files.
/// If it is destroyed without `commit`, the previous checkpoint is unchanged.
class PendingCheckpoint {
 public:
  /// With `retention`, `directory` is a series, and this is its next checkpoint. If it
  /// `is_private`, only the owner can access `directory`, and its parent if that is created.
  PendingCheckpoint(const Path& directory, std::optional<RetentionPolicy> retention,
                    bool is_private = false);
  PendingCheckpoint(const PendingCheckpoint&) = delete;
  PendingCheckpoint& operator=(const PendingCheckpoint&) = delete;
  ~PendingCheckpoint();

  /// Sets only `directory`, which is absolute, and `data_directory`.
  Manifest make_empty_manifest() const { return {directory_, data_directory_}; }
  void append_dense_state(std::string_view chunk);
  /// Requires that the shards have synced their files. Returns the committed directory.
  Path commit(const Manifest& manifest);

 private:
  void clean_up_directory() const noexcept;
  void remove_old_checkpoints() const;

  Path root_;
  std::optional<RetentionPolicy> retention_;
  File lock_;
  Path directory_;
  std::string data_directory_ = "data-" + generate_unique_name();
  std::optional<File> dense_state_;
  bool may_have_manifest_ = false;
  bool is_committed_ = false;
};

}  // namespace gradshard::detail
