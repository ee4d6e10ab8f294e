#pragma once

#include <optional>
#include <span>
#include <vector>

#include "server/engine/update_batch.h"
#include "server/protocol/request.h"
#include "server/protocol/shard_state.h"

namespace gradshard::detail {

/// The workers whose transactions are applied together: all, or one.
struct WorkerRange {
  int first = 0;
  int end = 0;
};

/// Orders the transactions of one job on one shard. A transaction is prepared, committed once all
/// shards have prepared it, and applied when the job's consistency allows. A worker has at most one
/// open transaction: one that is prepared or committed, but not applied.
///
/// A method that throws InvalidArgument has changed nothing.
class TransactionScheduler {
 public:
  /// The state before the first job.
  TransactionScheduler() = default;
  explicit TransactionScheduler(JobConfig config);
  /// The open transactions are not in `metadata`, and must be prepared again.
  explicit TransactionScheduler(const LogMetadata& metadata);
  void write_state(ShardState& state, bool includes_workers) const;
  void write_replies(LogMetadata& metadata) const;

  const JobConfig& get_config() const { return config_; }
  int get_worker_count() const { return config_.options.worker_count; }
  bool is_closed() const { return is_closed_; }
  /// Throws unless the job has that worker.
  const WorkerState& get_worker(int worker_index) const;
  std::span<const WorkerState> get_workers() const { return workers_; }
  /// Null if there is none.
  const Request* get_open_transaction(int worker_index) const;
  const PreparedBatch& get_prepared_batch(int worker_index) const { return batches_[worker_index]; }
  /// The reply to the worker's last applied transaction.
  const Reply& get_last_reply(int worker_index) const;
  /// The workers that the committed transactions of `worker_indices` are waiting for.
  std::vector<int> get_awaited_workers(std::span<const int> worker_indices) const;
  /// Whether the worker has committed a transaction that waits for those of all others.
  bool is_in_collective(int worker_index) const;
  bool has_waiting_collective() const;
  /// Whether the worker's next step would have to wait for another worker.
  bool is_at_staleness_bound(int worker_index) const;

  /// A first join withdraws the previous process's commit. The new process commits that transaction
  /// again if another shard has applied it, and otherwise replaces it.
  void add_incarnation(int worker_index, const JoinRequest& join);
  void record_repeated_barrier(int worker_index, bool is_passed);
  void record_leave(int worker_index);
  /// No worker can rejoin, so `bounded` consistency waits for none.
  void close_job() { is_closed_ = true; }
  void set_step_counts(std::int64_t step_count);

  /// Throws unless the worker may prepare `transaction_id` now.
  void check_can_prepare(int worker_index, std::int64_t transaction_id) const;
  /// Replaces an earlier attempt at the same transaction.
  void add_prepared(int worker_index, Request request, PreparedBatch batch);
  /// Replaces the rows of an open transaction.
  void replace_request(int worker_index, Request request, PreparedBatch batch);
  void commit_transaction(int worker_index, std::int64_t transaction_id);

  /// The workers whose transactions must be applied now, if any.
  std::optional<WorkerRange> find_ready_workers() const;
  std::span<const Request> get_requests(WorkerRange workers) const;
  std::span<const PreparedBatch> get_batches(WorkerRange workers) const;
  void finish_transactions(WorkerRange workers, Reply reply);

 private:
  bool counts_toward_staleness(int worker_index) const;
  std::int64_t get_min_step_count() const;
  void record_success(int worker_index);
  /// The steps that all others must have finished before this worker's transaction is applied.
  std::int64_t get_required_step_count(int worker_index) const;

  JobConfig config_;
  bool is_closed_ = false;
  // One for each worker. A request that is not a transaction stands for none.
  std::vector<WorkerState> workers_;
  std::vector<Request> requests_;
  std::vector<PreparedBatch> batches_;
  int committed_count_ = 0;  // Of the open transactions.
  // As in LogMetadata.
  Reply collective_reply_;
  std::vector<std::optional<Reply>> worker_replies_;
};

}  // namespace gradshard::detail
