#pragma once

#include <map>
#include <optional>
#include <unordered_map>
#include <vector>

#include "core/io/random.h"
#include "server/durability/checkpoint_transaction.h"
#include "server/durability/data_directory.h"
#include "server/durability/shard_metrics.h"
#include "server/protocol/request_reader.h"
#include "server/transactions/job_history.h"

namespace gradshard::detail {

struct DurableShardOptions {
  ShardEngineOptions engine = ShardEngineOptions();  // GCC 16 warns wrongly about `{}`.
  /// Where all dense tables are kept. Without it, each is where its options specify.
  std::optional<Device> device = {};
  CheckpointPathResolver checkpoint_paths = {};
  /// Without it, nothing is logged.
  std::optional<Path> data_directory = {};
  bool syncs_log = true;
  /// A snapshot is taken when the log has grown by this much, and by the size of the tables.
  std::int64_t min_log_bytes = 64 << 20;
  /// Whether recovery fails if the stored dense tables exceed the memory budget.
  bool limits_recovery = true;
  /// Unless the data directory has one.
  std::uint64_t shard_instance_id = generate_random_number();
};

/// An engine and its job, whose state is a function of the requests that it has accepted. Those
/// requests are its log, and executing them again is its recovery.
///
/// A rejection is a result. After an exception it cannot be used, and no more replies may be sent.
class DurableShard {
 public:
  /// Recovers from the data directory.
  DurableShard(Context& context, DurableShardOptions options);
  /// For a new shard without a data directory. Its instance id follows from the checkpoint.
  void initialize_from_checkpoint(const Manifest& manifest);

  ShardEngine& get_engine() { return engine_; }
  const TransactionScheduler& get_scheduler() const { return scheduler_; }
  const DurableShardOptions& get_options() const { return options_; }
  MemoryPool& get_row_pool() { return row_pool_; }
  ShardMetrics& get_metrics() { return metrics_; }
  std::int64_t get_log_sequence_number() const { return log_sequence_number_; }
  std::uint64_t get_instance_id() const { return options_.shard_instance_id; }
  /// Negative unless it was initialized from a checkpoint.
  std::int64_t get_checkpoint_step() const { return checkpoint_step_; }
  /// Negative without a log.
  std::int64_t get_log_bytes() const;
  ShardState get_state(const StatusRequest& request = {});
  /// The step counts with which a job would resume. Empty if it is new.
  std::vector<std::int64_t> find_step_counts(const JobOptions& job) const {
    return job_history_.find_step_counts(job, scheduler_);
  }
  /// By table index: the counts with which a worker that restarts continues. They are not logged.
  const std::map<int, std::int64_t>& get_rejected_step_counts() const {
    return rejected_step_counts_;
  }
  RequestReader create_request_reader();

  /// Returns whether `create_table` with this payload would create a table.
  Expected<bool> check_create_table(std::string_view payload);
  Expected<> check_pull(int worker_index, const Request& pull);
  Reply reply_to_inspection(std::string_view payload);

  /// Logs `request`, and applies every transaction that is now ready. A rejected request changes
  /// nothing. Requires that no background task is active.
  Expected<> execute_request(int worker_index, const Request& request);
  /// Makes the log survive a power failure, unless `syncs_log` is off and this is not `is_forced`.
  /// Call it before sending any reply.
  void sync_log(bool is_forced = false);

  /// Such as "a snapshot", or null. Tables can be read meanwhile, unless `is_loading`.
  const char* get_active_task_name() const;
  /// Whether the active task has failed, and is being retried.
  bool is_task_stalled() const { return directory_ && directory_->is_snapshot_stalled(); }
  bool is_loading() const { return checkpoint_ && checkpoint_->changes_tables(); }
  /// Processes a few megabytes of the active task, or starts a snapshot that is due. Returns false
  /// if there was nothing to do.
  bool run_background_task();

 private:
  // Each of these throws if it rejects the request.
  void stage_log_record(int worker_index, const Request& request);
  void dispatch_request(int worker_index, const Request& request);
  void prepare_transaction(int worker_index, const Request& request);
  void validate_request(int worker_index, const Request& request);
  void check_table_is_usable(int worker_index, Operation operation, int table_index);
  void create_table(const TableOptions& options);
  void open_job(JobConfig config);

  bool is_first_of_several_rounds(int worker_index, const Request& request) const;
  /// The options with the device that this shard keeps the table on.
  TableOptions resolve_table_options(TableOptions options) const;
  /// Throws if the table exists with other options.
  bool has_table(const TableOptions& options);

  void apply_ready_transactions();
  void record_step_outcome(const Request& step, Status status, int full_table_index);
  void record_assign_round(WorkerRange workers, const ReplyHeader& reply);
  void process_checkpoint_chunk();
  void finish_load(Reply reply);
  void supersede_open_transactions(const CheckpointRequest& load);

  void recover_state();
  void restore_metadata(const LogMetadata& metadata);
  void load_tables(const Manifest& manifest);
  void rotate_log(const std::string& snapshot);

  Context& context_;
  DurableShardOptions options_;
  MemoryPool row_pool_;
  ShardEngine engine_;
  std::vector<PartialLoadState> partial_loads_;         // For each table.
  std::vector<AssignProgress> assigns_;                 // For each table.
  std::unordered_map<std::string, int> table_indices_;  // By name.
  std::map<int, std::int64_t> rejected_step_counts_;
  TransactionScheduler scheduler_;
  JobHistory job_history_;
  OpenFiles verified_files_;  // Between a verification and its load.
  std::optional<CheckpointTransaction> checkpoint_;
  std::optional<DataDirectory> directory_;
  std::int64_t log_sequence_number_ = 0;
  std::int64_t checkpoint_step_ = -1;
  bool is_recovering_ = false;
  ShardMetrics metrics_;
};

}  // namespace gradshard::detail
