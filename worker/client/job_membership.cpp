#include "worker/client/job_membership.h"

#include <algorithm>

#include "comm/log.h"
#include "core/io/random.h"
#include "server/protocol/service_checks.h"

namespace gradshard::detail {
namespace {

constexpr const char* kConnecting = "connecting";

constexpr StatusRequest kWithWorkers{StatusRequest::kNoTables, true};
constexpr StatusRequest kWithoutWorkers{StatusRequest::kNoTables, false};

std::vector<ShardStatus> request_statuses(SessionClient& client, ShardRange shards,
                                          const StatusRequest& request) {
  std::vector<ShardStatus> statuses;
  for (const std::string& payload : client.send_control_request(
           shards, {Operation::get_status}, kConnecting, serialize_json(request))) {
    statuses.push_back(parse_json<ShardStatus>(payload));
  }
  return statuses;
}

ShardStatus request_first_status(SessionClient& client, const StatusRequest& request) {
  return request_statuses(client, SessionClient::kFirstShard, request).front();
}

/// From now on, a shard that restarts with another instance id is rejected.
std::vector<ShardStatus> validate_shard_addresses(SessionClient& client) {
  std::vector<ShardStatus> shards = get_shard_statuses(client, kWithWorkers);
  std::vector<std::string> addresses;
  addresses.reserve(shards.size());
  for (int i = 0; i < std::ssize(shards); ++i)
    addresses.push_back(client.get_connection(i).get_address());
  check_shard_order(shards, addresses);
  check_instance_ids(shards, addresses);
  for (int i = 0; const ShardStatus& shard : shards) {
    client.get_connection(i++).get_join_request() = {shard.state.shard_instance_id,
                                                     shard.state.log_sequence_number};
    client.limit_request_bytes(shard.max_request_bytes);
  }
  if (shards.size() == 1) return shards;
  std::vector<ShardStatus> later = get_shard_statuses(client, kWithWorkers);
  check_no_shard_is_behind(shards, later, addresses);
  return later;
}

bool can_continue_job(const ShardState& state, const JobOptions& job) {
  const bool has_ended =
      job.name.empty() && std::ranges::all_of(state.workers, &WorkerState::has_left);
  return !state.is_job_closed && state.job.options == job && !has_ended;
}

void send_open_job(SessionClient& client, ShardRange shards, const JobConfig& config) {
  client.send_control_request(shards, {Operation::open_job}, kConnecting, serialize_json(config));
}

/// Returns the configuration that shard 0 has accepted, which may be another process's.
JobConfig replace_job(SessionClient& client, const JobConfig& old, const JobOptions& job) {
  for (const ShardRange shards : {SessionClient::kFirstShard, client.get_other_shards()}) {
    client.send_control_request(shards, {Operation::close_job}, kConnecting,
                                serialize_json(CloseJobRequest{old.epoch}));
  }
  JobConfig next{old.epoch + 1, job, {}, std::vector<std::int64_t>(old.options.worker_count)};
  for (const ShardStatus& shard : get_shard_statuses(client, kWithWorkers)) {
    next.shard_ids.push_back(shard.state.shard_instance_id);
    if (shard.state.job.epoch != old.epoch) continue;  // Another process has opened a job.
    for (int i = 0; std::int64_t& count : next.committed_transaction_counts)
      count = std::max(count, shard.state.workers.at(i++).last_committed_transaction_id);
  }
  send_open_job(client, SessionClient::kFirstShard, next);
  return request_first_status(client, kWithoutWorkers).state.job;
}

/// It is above all earlier ones, and differs from that of a process that starts at the same time.
std::int64_t choose_incarnation(const std::vector<ShardStatus>& shards, std::int64_t epoch,
                                int worker_index) {
  constexpr std::int64_t kSize = JoinRequest::kGenerationSize;
  std::int64_t newest = 0;
  for (const ShardStatus& shard : shards) {
    if (shard.state.job.epoch == epoch)
      newest = std::max(newest, shard.state.workers.at(worker_index).incarnation);
  }
  return (newest / kSize + 1) * kSize + static_cast<std::int64_t>(generate_random_number() % kSize);
}

/// Returns the job's configuration, once every shard has opened it.
JobConfig open_job(SessionClient& client, const ShardState& first_shard, const JobOptions& job) {
  JobConfig config = first_shard.job;
  // The process that opened the job on shard 0 may have died.
  if (config.epoch > 0) send_open_job(client, client.get_other_shards(), config);
  if (can_continue_job(first_shard, job)) return config;
  config = replace_job(client, config, job);
  send_open_job(client, client.get_other_shards(), config);
  if (config.options != job)
    throw_error("cannot open {}: {} has just been opened on this service", job.to_description(),
                config.options.to_description());
  return config;
}

/// Throws MismatchError if the job of `epoch` has ended, or another process has joined first.
void join_job(SessionClient& client, std::int64_t epoch, int worker_index,
              std::int64_t incarnation) {
  const auto make_join_request = [&](int shard_index, bool is_first_join) {
    const JoinRequest& known = client.get_connection(shard_index).get_join_request();
    return JoinRequest{known.shard_instance_id,
                       known.log_sequence_number,
                       epoch,
                       worker_index,
                       incarnation,
                       is_first_join};
  };
  std::int64_t transaction_id = 0;
  for (const ShardRange range : {SessionClient::kFirstShard, client.get_other_shards()}) {
    client.send_control_request(range, {Operation::join}, kConnecting,
                                [&](int i) { return serialize_json(make_join_request(i, true)); });
    for (int i = range.first; i < range.end; ++i) {
      ShardConnection& connection = client.get_connection(i);
      connection.get_join_request() = make_join_request(i, false);
      transaction_id =
          std::max(transaction_id, connection.get_last_reply().committed_transaction_id);
    }
  }
  client.resume_after_transaction(transaction_id);
}

void open_and_join_job(SessionClient& client, std::vector<ShardStatus> shards,
                       const JobOptions& job, int worker_index) {
  if (shards.front().is_read_only)
    throw_error("{} serves a checkpoint: connect with read_only",
                client.get_connection(0).get_name());
  for (;; shards = get_shard_statuses(client, kWithWorkers)) {
    const std::int64_t epoch = open_job(client, shards.front().state, job).epoch;
    if (epoch != shards.front().state.job.epoch) shards = get_shard_statuses(client, kWithWorkers);
    try {
      join_job(client, epoch, worker_index, choose_incarnation(shards, epoch, worker_index));
      client.set_replaces_failed_worker(job.name.empty() && client.get_step_count() > 0 &&
                                        !shards.front().state.workers.at(worker_index).has_left);
      return;
    } catch (const MismatchError&) {  // NOLINT(bugprone-empty-catch): the loop tries again
    }
  }
}

void adopt_rejected_step_counts(Catalog& catalog, const ShardStatus& shard) {
  for (const auto& [table_index, count] : shard.rejected_step_counts) {
    if (table_index >= catalog.get_table_count()) continue;
    CatalogEntry& entry = catalog.get_entry(table_index);
    entry.rejected_step_count = std::max(entry.rejected_step_count, count);
  }
}

}  // namespace

std::vector<ShardStatus> get_shard_statuses(SessionClient& client, const StatusRequest& request) {
  std::vector<ShardStatus> shards = request_statuses(
      client, client.get_other_shards(), {StatusRequest::kNoTables, request.includes_workers});
  shards.insert(shards.begin(), request_first_status(client, request));
  return shards;
}

void connect_to_service(SessionClient& client, Catalog& catalog, const JobOptions& job,
                        int worker_index) {
  std::vector<ShardStatus> shards = validate_shard_addresses(client);
  if (!client.is_read_only()) open_and_join_job(client, std::move(shards), job, worker_index);
  try {
    client.refresh_catalog();
  } catch (const OutOfMemory& error) {
    log_warning(error.what());  // The tables before that one can be used.
  }
  shards = get_shard_statuses(client, {0, !client.is_read_only()});
  const ShardState& state = shards.front().state;
  if (!client.is_read_only())
    client.set_repeated_barrier_count(state.workers.at(worker_index).barrier_count);
  for (const ShardStatus& shard : shards) adopt_rejected_step_counts(catalog, shard);
  // A worker that rejoins continues with the learning rates of its job's last steps.
  const std::vector<TableState>& tables = state.tables;
  for (int i = 0; i < catalog.get_table_count(); ++i) {
    CatalogEntry& entry = catalog.get_entry(i);
    const AssignProgress& assign = tables.at(i).assign_progress;
    entry.learning_rate = tables[i].learning_rate;
    entry.was_found_trained = tables[i].step_count > 0 && assign.is_complete();
    entry.was_found_unassigned =
        !entry.was_found_trained && (assign.has_initial_weights || !assign.is_complete());
  }
}

}  // namespace gradshard::detail
