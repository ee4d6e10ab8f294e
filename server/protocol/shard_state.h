#pragma once

#include <gradshard/consistency.h>

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "server/protocol/assign_progress.h"
#include "server/protocol/partial_load_state.h"
#include "server/protocol/reply.h"

// The payloads that are JSON. shard_state.cpp lists their keys.

namespace gradshard::detail {

/// What all workers of a job must agree on.
struct JobOptions {
  /// Throws InvalidArgument.
  void validate() const;
  /// Such as "job 'a' (2 workers, sync)".
  std::string to_description() const;
  bool operator==(const JobOptions&) const = default;

  std::string name = {};
  int worker_count = 0;
  Consistency consistency = Consistency::sync;
  int staleness = 0;
};

/// The payload of `open_job`. Of concurrent requests, the first that shard 0 accepts wins.
struct JobConfig {
  std::int64_t epoch = 0;  ///< The number of jobs that the service has had, including this one.
  JobOptions options = {};
  std::vector<std::uint64_t> shard_ids = {};  ///< The `shard_instance_id` of each shard.
  /// For each worker of the previous job, the most transactions that any shard had committed.
  std::vector<std::int64_t> committed_transaction_counts = {};
  /// If a named job is resumed, each worker's step count. Shard 0 sets it.
  std::vector<std::int64_t> step_counts = {};
};

/// A named job that another has replaced. It can be resumed.
struct SuspendedJob {
  struct TableRate {
    int table_index = 0;
    double learning_rate = 0;
  };

  JobOptions options;
  std::vector<std::int64_t> step_counts;
  /// Only those that differ from the tables' options.
  std::vector<TableRate> learning_rates = {};
};

struct WorkerState {
  bool has_committed_transaction() const {
    return last_committed_transaction_id > last_applied_transaction_id;
  }

  /// Of the newest process that has joined as this worker, or 0.
  std::int64_t incarnation = 0;
  std::int64_t last_committed_transaction_id = 0;  ///< Every shard will apply it.
  std::int64_t last_applied_transaction_id = 0;    ///< On this shard; at most one behind.
  std::int64_t step_count = 0;
  bool has_left = false;
  /// Whether another worker has been restarted since this one left.
  bool is_rejoin_expected = false;
  /// The barriers that it has passed since its last step. A new process would repeat them.
  std::int64_t barrier_count = 0;
  /// Whether its current process has passed a barrier or started a step.
  bool is_past_last_barrier = false;
};

struct TableState {
  std::string spec;
  double learning_rate = 0;
  std::int64_t step_count = 0;
  std::int64_t byte_count = 0;
  PartialLoadState partial_load = {};
  AssignProgress assign_progress = {};
};

/// A shard's state, without its rows and open transactions.
struct ShardState {
  /// Chosen at random for a new data directory, so that clients notice a shard that lost its data.
  std::uint64_t shard_instance_id = 0;
  int shard_index = 0;
  int shard_count = 1;
  std::int64_t log_sequence_number = 0;  ///< The number of requests that have changed the shard.
  JobConfig job = {};
  bool is_job_closed = false;
  std::vector<WorkerState> workers = {};
  std::vector<TableState> tables = {};
};

/// The payload of `get_status`, which limits the size of the reply.
struct StatusRequest {
  static constexpr int kNoTables = INT32_MAX;

  int first_table_index = 0;  ///< Of `ShardState::tables`.
  bool includes_workers = true;
};

/// The reply to `get_status`.
struct ShardStatus {
  ShardState state;
  int table_count = 0;
  bool is_read_only = false;
  std::int64_t max_request_bytes = 0;
  std::int64_t log_bytes = -1;  ///< Negative without a log.
  int client_count = 0;
  std::vector<int> connected_workers = {};
  std::vector<int> awaited_workers = {};                         ///< Others are waiting for these.
  std::vector<std::int64_t> last_prepared_transaction_ids = {};  ///< One for each worker.
  std::string active_task = {};
  /// By table index, for a full table: `TableUpdate::rejected_step_count` for its next step.
  std::map<int, std::int64_t> rejected_step_counts = {};
};

/// The payload of `join`: what the client expects of the shard, and which worker it is.
struct JoinRequest {
  /// An incarnation is a generation times this, plus a random number below it.
  static constexpr std::int64_t kGenerationSize = 1 << 30;

  std::uint64_t shard_instance_id = 0;
  std::int64_t log_sequence_number = 0;  ///< The highest that the shard has acknowledged.
  std::int64_t epoch = 0;
  int worker_index = -1;  ///< Negative for a client that only reads.
  std::int64_t incarnation = 0;
  /// False when a process reconnects, and in logs of version 1.
  bool is_first_join = false;
};

struct CloseJobRequest {
  std::int64_t epoch = 0;
};

struct CreateTableRequest {
  std::string spec;
  /// In lockstep the workers choose the index. In a session it is -1, and shard 0 chooses.
  int table_index = -1;
};

/// The first record of a log.
struct LogMetadata {
  ShardState state;
  std::string snapshot;  ///< The directory with the tables' rows. Empty if there are no tables.
  /// The reply to the last transaction that was collective.
  Reply collective_reply = {};
  /// For each worker, the reply to its last transaction, unless that is `collective_reply`.
  std::vector<std::optional<Reply>> worker_replies = {};
  /// Extensions of the format that the log uses. A release rejects a log with one that it lacks.
  std::vector<std::string> required_features = {};
  std::vector<SuspendedJob> suspended_jobs = {};
};

// For the types above that are payloads or records, and for Reply. Parsing throws InvalidArgument.
template <class Message>
std::string serialize_json(const Message& message);
template <class Message>
Message parse_json(std::string_view text);

}  // namespace gradshard::detail
