#pragma once

#include <memory>
#include <optional>

#include "comm/polling.h"
#include "server/checkpoint/checkpoint_task.h"
#include "server/checkpoint/pending_checkpoint.h"
#include "server/durability/write_ahead_log.h"
#include "server/protocol/shard_state.h"

namespace gradshard::detail {

/// A shard's files: a log, and the snapshot of the tables that the log starts from. Replacing the
/// log is what commits a new snapshot.
class DataDirectory {
 public:
  /// Makes the files private to their owner. Throws FileError if another server has locked the
  /// directory, or if its log has been removed.
  explicit DataDirectory(const Path& directory);

  /// False until the first `rotate_log`.
  bool has_log() const { return log_.has_value(); }
  WriteAheadLog& get_log() { return *log_; }
  const WriteAheadLog& get_log() const { return *log_; }

  /// Passes the log's metadata to `restore`, and then each request to `replay`, in the current
  /// encoding. Only if that succeeds is a log of an older version rewritten, atomically. An
  /// InvalidArgument from either callback becomes a FileError that names the log.
  void recover_log(FunctionRef<void(const LogMetadata&)> restore,
                   WriteAheadLog::VisitRecord replay);
  Manifest read_snapshot(const std::string& name) const;

  /// Throws FileError unless the disk now has space for the snapshot that must follow `load`.
  void check_space_for_load(ShardEngine& engine, const CheckpointRequest& load) const;
  /// For tables that the log cannot reproduce. `run_snapshot_task` retries until it succeeds.
  void require_snapshot() { is_snapshot_required_ = true; }
  /// While this is true, no table may change.
  bool has_active_snapshot() const { return snapshot_task_ || is_snapshot_required_; }
  /// Whether a snapshot that is required has failed.
  bool is_snapshot_stalled() const { return is_snapshot_required_ && has_snapshot_failed_; }
  /// Begins a snapshot if one `is_due` or required, writes a chunk of it, or passes its name to
  /// `commit_snapshot`, which must call `rotate_log`. Returns false if there was nothing to do.
  /// A snapshot that fails is removed and retried later.
  bool run_snapshot_task(ShardEngine& engine, bool is_due,
                         FunctionRef<void(const std::string&)> commit_snapshot);

  /// Replaces the log by one with `metadata` and the records that `write_transactions` appends.
  void rotate_log(const LogMetadata& metadata,
                  FunctionRef<void(WriteAheadLog::AppendRecord)> write_transactions);

 private:
  Path get_log_path() const { return directory_ / "log"; }
  void replay_log(FunctionRef<void(const LogMetadata&)> restore, WriteAheadLog::VisitRecord replay);
  /// Removes the other snapshots, and logs that were never completed.
  void remove_orphaned_files() const;
  void record_log_creation() const;
  void check_available_space(std::int64_t snapshot_bytes) const;
  void begin_snapshot(ShardEngine& engine);
  /// Returns the name once the snapshot is complete and synced.
  std::optional<std::string> write_snapshot_chunk();
  void abandon_snapshot(const FileError& error);

  Path directory_;
  File lock_;
  std::optional<WriteAheadLog> log_;
  std::string snapshot_name_;  // The one that the log starts from.

  std::optional<PendingCheckpoint> pending_snapshot_;
  Manifest snapshot_manifest_{};
  std::unique_ptr<CheckpointTask> snapshot_task_;
  int shard_index_ = 0;
  bool is_snapshot_required_ = false;
  bool has_snapshot_failed_ = false;
  Clock::time_point snapshot_start_time_;
  Clock::time_point snapshot_retry_time_;
};

}  // namespace gradshard::detail
