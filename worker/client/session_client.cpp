#include "worker/client/session_client.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "comm/log.h"
#include "core/kernels/cuda/runtime.h"
#include "server/protocol/table_checks.h"
#include "server/protocol/table_spec.h"
#include "worker/client/job_membership.h"

namespace gradshard::detail {

SessionClient::SessionClient(Node& node, Catalog& catalog) : Client(node, catalog) {
  for (int i = 0; i < node.get_topology().shard_count; ++i)
    connections_.emplace_back(node, catalog, i);
}

// No bytes move between calls, so this one waits until its request and its commit are sent. Neither
// depends on other workers.
void SessionClient::send_call(PendingCall& call) {
  const gpu::ProfileRange range("gradshard send");
  if (reject_if_too_large(call) && !is_collective_transaction(call)) return;
  run_or_abort_cluster([&] {
    queued_calls_.push_back(&call);
    wait_until(call, [&] {
      return !needs_commit_ && std::ranges::none_of(connections_, &ShardConnection::is_sending);
    });
  });
}

void SessionClient::wait_for_replies(PendingCall& call) {
  wait_until(call, [&] {
    const bool is_aborting = abort_ && open_transaction_ == &*abort_;
    return call.awaited_reply_count == 0 && !std::ranges::contains(queued_calls_, &call) &&
           !is_aborting;
  });
}

void SessionClient::wait_until(const PendingCall& call, FunctionRef<bool()> is_done) {
  // Each progress notice restarts the timeout.
  for (bool has_notice = true; std::exchange(has_notice, false);) {
    const auto poll = [&] {
      poll_connections();
      for (ShardConnection& connection : connections_)
        has_notice |= connection.consume_progress_notice();
      return has_notice || is_done();
    };
    if (node_.get_messenger().wait_until(poll, node_.get_timeout()) && is_done()) return;
  }
  std::vector<std::string> delays;
  for (const ShardConnection& connection : connections_) {
    if (!connection.is_idle()) delays.push_back(connection.describe_delay());
  }
  const OperationTraits& traits = get_traits(call.header.operation);
  const bool is_training_call = traits.has_tables || traits.is_transaction;
  throw_error<PeerError>("{}{}: waited {} s for {}",
                         is_training_call ? fmt::format("step {}, ", get_step_count() + 1) : "",
                         call.get_description(catalog_), get_seconds(node_.get_timeout()),
                         fmt::join(delays, "; and for "));
}

void SessionClient::poll_connections() {
  for (bool has_posted = true; has_posted;) {
    for (ShardConnection& connection : connections_) connection.poll_replies();
    has_posted = advance_transaction();
    for (; !queued_calls_.empty() && can_dispatch(*queued_calls_.front()); has_posted = true) {
      dispatch_call(*queued_calls_.front());
      queued_calls_.erase(queued_calls_.begin());
    }
  }
}

bool SessionClient::advance_transaction() {
  if (open_transaction_ == nullptr || open_transaction_->awaited_reply_count > 0) return false;
  PendingCall& call = *open_transaction_;
  if (std::exchange(needs_commit_, false) && call.reply.status == Status::ok) {
    post_to_all_shards(call, true);
    return true;
  }
  const std::int64_t committed_id = connections_.front().get_last_reply().committed_transaction_id;
  // A shard may have capacity for the workers that prepared earlier, which are now waiting.
  const bool lacks_capacity = call.reply.status == Status::out_of_memory ||
                              call.reply.status == Status::data_directory_error;
  if (lacks_capacity && committed_id == last_transaction_id_ && is_collective_transaction(call) &&
      call.header.operation != Operation::abort) {
    dispatch_abort(call);
    return true;
  }
  last_transaction_id_ = committed_id;
  open_transaction_ = nullptr;
  return false;
}

bool SessionClient::can_dispatch(const PendingCall& call) const {
  return get_traits(call.header.operation).is_transaction ? open_transaction_ == nullptr
                                                          : !needs_commit_;
}

// Between ranks, a crash ends the job, and only a hashed table can reject a request on one shard.
bool SessionClient::requires_commit(const PendingCall& call) const {
  if (node_.get_service() != nullptr)
    return connections_.size() > 1 || !connections_.front().is_idle();
  return connections_.size() > 1 && std::ranges::any_of(call.tables, [&](const ShardedRows& rows) {
           return catalog_.get_options(rows.table_index).hashed.has_value();
         });
}

void SessionClient::dispatch_call(PendingCall& call) {
  if (!get_traits(call.header.operation).is_transaction) return post_to_all_shards(call);
  if (call.reply.status != Status::ok) return dispatch_abort(call);
  replaces_failed_worker_ = false;
  if (call.header.operation == Operation::step) repeated_barrier_count_ = 0;
  needs_commit_ = requires_commit(call);
  call.header.transaction_id = last_transaction_id_ + 1;
  call.header.flags.is_auto_commit = !needs_commit_;
  open_transaction_ = &call;
  post_to_all_shards(call);
}

// Workers start at different shards.
void SessionClient::post_to_all_shards(PendingCall& call, bool is_commit) {
  for (std::size_t i = 0; i < connections_.size(); ++i)
    connections_[(node_.get_rank() + i) % connections_.size()].post_request(call, is_commit);
}

bool SessionClient::reject_if_too_large(PendingCall& call) const {
  const Operation operation = call.header.operation;
  for (int i = 0; i < std::ssize(connections_); ++i) {
    std::int64_t bytes = sizeof(RequestHeader) + call.payload.size();
    for (const ShardedRows& rows : call.tables) {
      const WireFormat format =
          get_wire_format(catalog_.get_options(rows.table_index), call.header);
      const std::int64_t row_bytes =
          operation == Operation::pull ? 8 : format.get_row_and_id_bytes();
      bytes += sizeof(TableRequestHeader) + rows.slice_shard(rows.ids, i).numel() * row_bytes;
    }
    if (bytes <= max_request_bytes_) continue;
    call.reply.status = Status::invalid_argument;
    call.error_message = fmt::format("{} requires a request of {} bytes, but {} accepts at most {}",
                                     call.get_description(catalog_), bytes,
                                     connections_[i].get_name(), max_request_bytes_);
    return true;
  }
  return false;
}

bool SessionClient::is_collective_transaction(const PendingCall& call) const {
  return get_traits(call.header.operation).is_transaction &&
         node_.get_job().consistency == Consistency::sync && node_.get_job().worker_count > 1;
}

void SessionClient::dispatch_abort(const PendingCall& rejected) {
  const RequestError error{
      rejected.reply.status,
      fmt::format("worker {} aborted the call: {}", node_.get_rank(), rejected.error_message),
      rejected.reply.full_table_index};
  dispatch_call(
      abort_.emplace(node_.get_context(), RequestHeader{Operation::abort}, "", error.encode()));
}

void SessionClient::limit_request_bytes(std::int64_t bytes) {
  max_request_bytes_ = std::min(max_request_bytes_, bytes);
}

std::vector<std::string> SessionClient::send_control_request(
    ShardRange shards, const RequestHeader& header, const std::string& description,
    FunctionRef<std::string(int)> get_payload) {
  std::deque<PendingCall> calls;
  run_or_abort_cluster([&] {
    for (int i = shards.first; i < shards.end; ++i)
      connections_[i].post_request(
          calls.emplace_back(node_.get_context(), header, description, get_payload(i)));
    for (const PendingCall& call : calls)
      wait_until(call, [&] { return call.awaited_reply_count == 0; });
  });
  std::vector<std::string> payloads;
  for (int shard_index = shards.first; PendingCall& call : calls) {
    call.throw_if_rejected(catalog_, get_step_count() + 1);
    payloads.push_back(call.reply_payloads.empty() ? ""
                                                   : std::move(call.reply_payloads[shard_index]));
    ++shard_index;
  }
  return payloads;
}

std::vector<std::string> SessionClient::send_control_request(ShardRange shards,
                                                             const RequestHeader& header,
                                                             const std::string& description,
                                                             const std::string& payload) {
  return send_control_request(shards, header, description, [&](int) { return payload; });
}

void SessionClient::resume_after_transaction(std::int64_t transaction_id) {
  PendingCall call(node_.get_context(), {Operation::commit}, "rejoining");
  call.header.transaction_id = transaction_id;
  run_or_abort_cluster([&] {
    post_to_all_shards(call);
    wait_until(call, [&] { return call.awaited_reply_count == 0; });
  });
  // A rejection of the transaction itself concerned the previous process.
  const auto has_committed = [&](const ShardConnection& connection) {
    return connection.get_last_reply().committed_transaction_id == transaction_id;
  };
  if (!std::ranges::all_of(connections_, has_committed))
    call.throw_if_rejected(catalog_, call.step_count + 1);
  last_transaction_id_ = transaction_id;
  set_step_count(call.step_count);
}

void SessionClient::send_create_table(ShardRange shards, const TableOptions& options,
                                      RequestFlags flags) {
  send_control_request(shards, {.operation = Operation::create_table, .flags = flags},
                       fmt::format("table '{}'", options.name),
                       serialize_json(CreateTableRequest{serialize_table_options(options)}));
}

// Shard 0 decides between concurrent requests, and assigns the table indices.
int SessionClient::create_table(const TableOptions& options) {
  check_table_options(options);
  if (!catalog_.find_table(options.name)) refresh_catalog();
  if (!catalog_.find_table(options.name)) {
    if (is_read_only())
      throw_error("there is no table '{}', and this client is read-only", options.name);
    // Nothing undoes a creation, so all shards first check that it would succeed.
    send_create_table(get_all_shards(), options, {.is_dry_run = true});
    send_create_table(kFirstShard, options);
    refresh_catalog();
  }
  const int table_index = catalog_.find_table(options.name).value();
  check_same_options(catalog_.get_options(table_index), options);
  if (options.device.is_cuda() && catalog_.get_options(table_index).device.is_cpu())
    throw_error<DeviceError>("table '{}' is on the CPU, but device is cuda", options.name);
  return table_index;
}

// It also creates shard 0's tables on any shard that lacks them.
void SessionClient::refresh_catalog() {
  const std::vector<ShardStatus> shards =
      get_shard_statuses(*this, {catalog_.get_table_count(), false});
  const int min_table_count = std::ranges::min(shards, {}, &ShardStatus::table_count).table_count;
  for (const TableState& table : shards.front().state.tables) {
    const TableOptions options = parse_table_options(table.spec);
    if (catalog_.get_table_count() >= min_table_count) {
      if (is_read_only()) return;
      TableOptions requested = options;
      if (node_.get_service() != nullptr) requested.device = Device::cpu();  // Each shard chooses.
      send_create_table(get_other_shards(), requested);
    }
    catalog_.add_table(options);
  }
}

bool SessionClient::skip_repeated_barrier() {
  if (repeated_barrier_count_ == 0) return false;
  const bool is_passed =
      send_control_request(kFirstShard, {Operation::repeat_barrier}, kBarrierName).front() ==
      kBarrierPassed;
  repeated_barrier_count_ = is_passed ? repeated_barrier_count_ - 1 : 0;
  return is_passed;
}

std::vector<std::string> SessionClient::run_checkpoint_task(Operation operation,
                                                            const std::string& description,
                                                            std::string payload) {
  PendingCall call(node_.get_context(), {operation}, description, std::move(payload));
  run_call(call);
  call.reply_payloads.resize(connections_.size());
  return std::move(call.reply_payloads);
}

std::string SessionClient::run_directory_operation(const std::string& description,
                                                   const std::string& request,
                                                   CheckpointDirectory& local) {
  if (node_.get_service() == nullptr) return local.execute_request(request);
  return send_control_request(kFirstShard, {Operation::checkpoint_directory}, description, request)
      .front();
}

// In `bounded`, the other workers need this request. An unnamed job needs it to end. Otherwise it
// only lets another job start sooner, so a program should not wait for a service that has stopped.
void SessionClient::leave_service() {
  const JobOptions& job = node_.get_job();
  const bool delays_workers = job.consistency == Consistency::bounded && job.worker_count > 1;
  const bool ends_job = job.name.empty() && get_step_count() > 0;
  if (!delays_workers) node_.limit_timeout(std::chrono::seconds(ends_job ? 30 : 2));
  try {
    send_control_request(get_all_shards(), {Operation::leave}, "close");
  } catch (const Error& error) {
    const bool is_fenced = std::ranges::any_of(connections_, &ShardConnection::is_terminated);
    if ((delays_workers || ends_job) && !is_fenced)
      log_warning(
          fmt::format("this worker may not have left {}: {}", job.to_description(), error.what()));
  }
}

void SessionClient::leave_cluster(bool is_graceful) {
  const RequestHeader header{Operation::leave};
  if (node_.get_service() != nullptr) {
    // A worker that has failed may rejoin.
    const bool is_worker = connections_.front().get_join_request().worker_index >= 0;
    if (is_graceful && is_worker && !replaces_failed_worker_) leave_service();
    return;
  }
  if (is_graceful) return void(send_control_request(get_all_shards(), header, "close"));
  for (int i = 0; i < std::ssize(connections_); ++i)
    node_.get_messenger().send(node_.get_topology().get_shard_rank(i), Channel::request,
                               encode_record(node_.get_context(), header));
  node_.get_messenger().wait_for_sends(kErrorFlushTimeout);
}

}  // namespace gradshard::detail
