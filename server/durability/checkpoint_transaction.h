#pragma once

#include <memory>
#include <optional>

#include "server/checkpoint/checkpoint_path_resolver.h"
#include "server/checkpoint/checkpoint_task.h"
#include "server/transactions/transaction_scheduler.h"

namespace gradshard::detail {

/// A save or a load that is being applied, which takes many calls.
class CheckpointTransaction {
 public:
  /// If it `is_replayed` from a log, an earlier process may have started it. `device` is that of
  /// all of the shard's dense tables, if it has one. See `create_load_task` for `verified_files`.
  CheckpointTransaction(WorkerRange workers, const Request& request, bool is_replayed,
                        std::optional<Device> device = {}, OpenFiles* verified_files = nullptr);

  WorkerRange get_workers() const { return workers_; }
  const CheckpointRequest& get_request() const { return request_; }
  bool is_save() const { return is_save_; }
  bool changes_tables() const { return !is_save_ && !request_.verify_only; }

  /// Returns the transaction's reply once it has finished or failed.
  std::optional<Reply> process_chunk(ShardEngine& engine, const CheckpointPathResolver& paths);

 private:
  std::unique_ptr<CheckpointTask> create_task(ShardEngine& engine,
                                              const CheckpointPathResolver& paths) const;
  /// Sets where a verification's new tables would be, and finds those that have been created.
  void resolve_new_tables(ShardEngine& engine, CheckpointRequest& request) const;

  WorkerRange workers_;
  bool is_save_;
  bool is_replayed_;
  std::optional<Device> device_;
  OpenFiles* verified_files_;
  CheckpointRequest request_;
  std::unique_ptr<CheckpointTask> task_;
};

}  // namespace gradshard::detail
