#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/checkpoint/checkpoint_path_resolver.h"
#include "server/checkpoint/pending_checkpoint.h"

namespace gradshard::detail {

/// An operation that the first worker requests. The values are part of the protocol.
enum class DirectoryOperation : std::uint8_t {
  /// Takes the `RetentionPolicy` members, with a `keep_count` of 0 for a single checkpoint.
  /// Returns the pending checkpoint's directory and data directory.
  begin_save,
  /// Takes the data directory and the manifest's last chunk. Returns the directory, or nothing if
  /// the pending checkpoint was dropped.
  commit,
  /// Returns the directory, or nothing if there is no pending checkpoint.
  abort,
  /// Validates everything except the rows. Returns the directory and the manifest.
  open,
  /// Returns the checkpoints' directories, newest first.
  list,
  /// Takes a chunk of the pending checkpoint's manifest.
  append_manifest,
  /// Takes a chunk of the pending checkpoint's dense state.
  append_dense_state,
  /// Takes the data directory and the index of a chunk of its dense state. Returns that chunk.
  read_dense_state
};

std::string encode_directory_request(DirectoryOperation operation, const Path& directory,
                                     std::vector<std::string> arguments = {});

/// Executes directory requests: on the first worker or, for a client of a service, on shard 0.
class CheckpointDirectory {
 public:
  explicit CheckpointDirectory(CheckpointPathResolver path_resolver = {})
      : path_resolver_(std::move(path_resolver)) {}

  /// Returns the operation's results as an encoded string list.
  std::string execute_request(std::string_view request);
  /// Removes the files of an uncommitted save, if there is one, and releases its lock.
  void abort_save();

 private:
  using StringList = std::vector<std::string>;

  StringList begin_save(const Path& directory, const StringList& arguments);
  void append_manifest(std::string_view chunk);
  StringList commit_save(const Path& directory, const StringList& arguments);
  StringList open_checkpoint(const Path& directory) const;
  StringList list_checkpoints(const Path& series) const;

  CheckpointPathResolver path_resolver_;
  ValidationCache validation_cache_;
  std::optional<PendingCheckpoint> pending_checkpoint_;
  std::string pending_manifest_;
};

}  // namespace gradshard::detail
