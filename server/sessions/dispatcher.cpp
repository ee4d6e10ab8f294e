#include "server/sessions/dispatcher.h"

#include <algorithm>

namespace gradshard::detail {

Dispatcher::Dispatcher(DurableShard& shard, const SessionLimits& limits)
    : shard_(shard),
      scheduler_(shard.get_scheduler()),
      is_read_only_(limits.is_read_only),
      admission_(scheduler_, active_sessions_, limits),
      membership_(shard, sessions_, limits.job_timeout) {
  shard.get_row_pool().set_max_idle_bytes(limits.request_memory / 2);
}

void Dispatcher::add_session(Session& session) {
  sessions_.push_back(&session);
  resume_session(session);
}

void Dispatcher::remove_session(Session& session) {
  membership_.record_activity(session);
  admission_.remove_session(session);
  for (auto* list : {&sessions_, &active_sessions_, &resumed_sessions_})
    std::erase(*list, &session);
}

bool Dispatcher::process_requests() {
  bool has_progressed = false;
  active_sessions_.append_range(resumed_sessions_);
  resumed_sessions_.clear();
  for (Session* session : active_sessions_) {
    membership_.record_activity(*session);
    has_progressed |= session->read_requests([&](const RequestHeader& header, std::int64_t bytes) {
      return admission_.admit_request(*session, header, bytes);
    });
  }
  // One worker's commit can finish the transactions of others, and all share one sync.
  for (bool has_served = true; has_served; has_progressed |= has_served) {
    has_served = has_waiting_request_ = false;
    for (Session* session : active_sessions_) has_served |= serve_session(*session);
  }
  send_wait_notices();
  shard_.sync_log();
  for (Session* session : active_sessions_) has_progressed |= session->write_replies();
  return shard_.run_background_task() || has_progressed;
}

bool Dispatcher::serve_session(Session& session) {
  Request* request = session.get_current_request();
  if (request == nullptr) return false;
  const bool is_pull = request->header.operation == Operation::pull;
  const std::int64_t sequence_number = shard_.get_log_sequence_number();
  const OptionalReply reply = handle_request(session, *request);
  if (session.is_terminated()) return true;
  if (!reply) {
    has_waiting_request_ = true;
    return shard_.get_log_sequence_number() != sequence_number;
  }
  is_pull && reply->is_ok() ? session.queue_rows() : session.queue_reply(*reply);
  return true;
}

OptionalReply Dispatcher::handle_request(Session& session, Request& request) {
  const Operation operation = request.header.operation;
  switch (operation) {
    case Operation::pull:
      if (shard_.is_loading()) return std::nullopt;
      return Reply::from_result(shard_.check_pull(session.get_worker_index(), request));
    case Operation::inspect_table:
      if (shard_.is_loading()) return std::nullopt;
      return shard_.reply_to_inspection(request.payload);
    case Operation::get_status:
      return capture_reply([&] {
        const auto query =
            request.payload.empty() ? StatusRequest{} : parse_json<StatusRequest>(request.payload);
        return Reply{.payload = serialize_json(get_status(session.get_access(), query))};
      });
    case Operation::join:
      return membership_.join_job(session, request);
    case Operation::close_job:
      return membership_.close_job(request);
    case Operation::open_job:
      return membership_.open_job(request);
    default:
      break;
  }
  const int worker_index = session.get_worker_index();
  if (worker_index < 0)
    return Reply::format_error(Status::invalid_argument,
                               "{} requires a client that has joined the job",
                               get_traits(operation).name);
  if (operation == Operation::checkpoint_directory) {
    return capture_reply([&] {
      return Reply{.payload = session.get_checkpoint_directory().execute_request(request.payload)};
    });
  }
  if (shard_.get_active_task_name() != nullptr) return std::nullopt;
  if (operation == Operation::repeat_barrier) return membership_.repeat_barrier(worker_index);
  if (operation == Operation::create_table) return create_table(request);
  if (operation == Operation::commit || get_traits(operation).is_transaction)
    return handle_transaction(worker_index, request);
  return Reply::from_result(shard_.execute_request(worker_index, request));
}

// A transaction or commit that is repeated finds its id committed, and only waits for the reply.
OptionalReply Dispatcher::handle_transaction(int worker_index, Request& request) {
  const WorkerState& worker = scheduler_.get_worker(worker_index);
  const std::int64_t transaction_id = request.header.transaction_id;
  if (transaction_id != worker.last_committed_transaction_id) {
    Expected<> result;
    if (has_gradients(request.header.operation))
      result = admission_.check_step_fits(worker_index, request);
    if (result) result = shard_.execute_request(worker_index, request);
    if (!result || transaction_id != worker.last_committed_transaction_id)
      return Reply::from_result(result);
    // The scheduler has the rows, so the session need not hold them too.
    request = {{.operation = Operation::commit, .transaction_id = transaction_id}};
  }
  if (worker.has_committed_transaction()) return std::nullopt;
  return scheduler_.get_last_reply(worker_index);
}

Reply Dispatcher::create_table(const Request& request) {
  return Reply::from_result(shard_.check_create_table(request.payload).and_then([&](bool is_new) {
    return is_new && !request.header.flags.is_dry_run ? shard_.execute_request(-1, request)
                                                      : Expected<>();
  }));
}

int Dispatcher::count_sessions(Access access) const {
  return static_cast<int>(std::ranges::count(sessions_, access, &Session::get_access));
}

void Dispatcher::send_wait_notices() {
  constexpr Timeout kNoticeInterval{50};
  if (!has_waiting_request()) return;
  const Clock::time_point now = Clock::now();
  if (now - last_notice_time_ < kNoticeInterval) return;
  last_notice_time_ = now;
  const char* task = shard_.get_active_task_name();
  const bool is_progressing = task != nullptr && !shard_.is_task_stalled();
  admission_.send_wait_notices(is_progressing);
  for (Session* session : active_sessions_) {
    if (!session->has_waited(kNoticeInterval)) continue;
    if (task != nullptr) {
      session->send_wait_notice(task, is_progressing);
    } else {
      session->send_wait_notice(membership_.describe_wait(*session), false);
    }
  }
}

ShardStatus Dispatcher::get_status(Access access, const StatusRequest& request) {
  ShardStatus status{.state = shard_.get_state(request),
                     .table_count = shard_.get_engine().get_table_count(),
                     .is_read_only = is_read_only_,
                     .max_request_bytes = admission_.get_max_request_bytes(access),
                     .log_bytes = shard_.get_log_bytes(),
                     .client_count = static_cast<int>(sessions_.size()),
                     .rejected_step_counts = shard_.get_rejected_step_counts()};
  if (const char* task = shard_.get_active_task_name()) status.active_task = task;
  if (request.includes_workers) write_worker_status(status);
  return status;
}

void Dispatcher::write_worker_status(ShardStatus& status) const {
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    const int open_count = scheduler_.get_open_transaction(i) != nullptr ? 1 : 0;
    status.last_prepared_transaction_ids.push_back(
        scheduler_.get_worker(i).last_applied_transaction_id + open_count);
  }
  for (const Session* session : sessions_) {
    if (session->get_worker_index() >= 0)
      status.connected_workers.push_back(session->get_worker_index());
  }
  std::ranges::sort(status.connected_workers);
  status.awaited_workers = scheduler_.get_awaited_workers(status.connected_workers);
}

}  // namespace gradshard::detail
