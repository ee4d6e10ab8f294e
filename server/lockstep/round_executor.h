#pragma once

#include <memory>
#include <optional>
#include <span>

#include "server/checkpoint/checkpoint_task.h"
#include "server/engine/shard_engine.h"
#include "server/protocol/reply.h"
#include "server/protocol/request.h"

namespace gradshard::detail {

/// Executes rounds on one shard. A round is one request from each worker, and every shard gets the
/// same rounds in the same order.
class RoundExecutor {
 public:
  /// There are no `peers` in a local cluster.
  RoundExecutor(Context& context, const ShardEngineOptions& options,
                std::optional<ShardPeers> peers);

  ShardEngine& get_engine() { return engine_; }
  std::int64_t get_step_count() const { return step_count_; }

  /// Returns the reply for all workers. `requests` have passed `check_collective_call`, and are no
  /// pulls. `wait_for_rows` is as in `apply_requests`.
  Reply execute_round(std::span<const Request> requests, FunctionRef<void()> wait_for_rows);

 private:
  Reply create_table(const Request& request);
  Reply apply_round(std::span<const Request> requests, FunctionRef<void()> wait_for_rows);
  /// Fails on all shards if it has on any. Only that shard's reply has the message.
  Reply all_reduce_status(Reply local);
  Reply process_task_chunk(const Request& request);
  /// Unless `kept_table_count` is empty, it also removes the later tables.
  void cancel_task(std::string_view kept_table_count);

  ShardEngine engine_;
  std::optional<ShardPeers> peers_;
  OpenFiles verified_files_;
  std::unique_ptr<CheckpointTask> task_;
  // A verification holds its part of the budget until all shards have finished theirs.
  std::unique_ptr<CheckpointTask> finished_task_;
  bool keeps_finished_task_ = false;
  std::int64_t step_count_ = 0;
  std::int64_t step_count_after_task_ = 0;
};

}  // namespace gradshard::detail
