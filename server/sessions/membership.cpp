#include "server/sessions/membership.h"

#include <algorithm>

#include "comm/log.h"

namespace gradshard::detail {
namespace {

constexpr const char* kJobReplaced = "another job has replaced this one";

}  // namespace

Session* Membership::find_session(int worker_index) const {
  const auto found = std::ranges::find(sessions_, worker_index, &Session::get_worker_index);
  return found == sessions_.end() ? nullptr : *found;
}

void Membership::check_instance_id(std::uint64_t expected_id) const {
  if (expected_id == shard_.get_instance_id()) return;
  throw_error(
      "shard instance id mismatch: expected {:016x}, got {:016x}; the shard was restarted with an "
      "empty or different --data directory",
      expected_id, shard_.get_instance_id());
}

void Membership::check_join_request(const JoinRequest& join, Access access) const {
  check_instance_id(join.shard_instance_id);
  if (join.log_sequence_number > shard_.get_log_sequence_number()) {
    throw_error("the shard was restarted in an older state, with {} of {} acknowledged changes",
                shard_.get_log_sequence_number(), join.log_sequence_number);
  }
  if (join.worker_index >= 0 && access != Access::write)
    throw_error("the read-only token does not allow training");
}

Expected<> Membership::check_join_is_current(const JoinRequest& join) const {
  if (join.worker_index < 0) return {};
  const bool can_retry = join.is_first_join && shard_.get_engine().get_shard_index() == 0;
  const Status status = can_retry ? Status::mismatch : Status::invalid_argument;
  if (!is_job_open(join.epoch)) return std::unexpected(RequestError{status, kJobReplaced});
  // Of two joins that are based on the same status, the later may be that of a dead process.
  const std::int64_t current = scheduler_.get_worker(join.worker_index).incarnation;
  const bool has_same_generation =
      join.incarnation / JoinRequest::kGenerationSize == current / JoinRequest::kGenerationSize;
  if (join.incarnation < std::max<std::int64_t>(1, current) ||
      (join.is_first_join && join.incarnation != current && has_same_generation)) {
    return std::unexpected(RequestError{
        status, fmt::format("another process has replaced worker {}", join.worker_index)});
  }
  return {};
}

// A worker that has left an unnamed job connects again either for the next job, or because the
// workers were restarted after a failure. Only the other workers can show that it is the latter.
bool Membership::must_wait_for_next_job(const WorkerState& worker) const {
  const auto has_steps = [](const WorkerState& other) { return other.step_count > 0; };
  if (worker.is_rejoin_expected || scheduler_.has_waiting_collective() ||
      std::ranges::none_of(scheduler_.get_workers(), has_steps)) {
    return false;
  }
  const auto is_worker = [](const Session* session) { return session->get_worker_index() >= 0; };
  return std::ranges::any_of(sessions_, is_worker) || get_idle_time() < job_timeout_;
}

OptionalReply Membership::join_job(Session& session, const Request& request) {
  JoinRequest join;
  Expected<> is_current;
  const Expected<> validation =
      capture_error([&] {
        check_join_request(join = parse_json<JoinRequest>(request.payload), session.get_access());
        is_current = check_join_is_current(join);
      }).and_then([&] { return is_current; });
  if (!validation && validation.error().status == Status::mismatch)
    return Reply::from_result(validation);
  if (!validation) {  // The requests that the client sent behind this one must not be served.
    session.terminate_session(validation.error().message);
    return std::nullopt;
  }
  const int worker_index = join.worker_index;
  if (worker_index < 0) return Reply{};

  Session* previous = find_session(worker_index);
  const WorkerState& worker = scheduler_.get_worker(worker_index);
  if (join.incarnation > worker.incarnation) {
    const JobOptions& job = scheduler_.get_config().options;
    if (previous != nullptr && job.name.empty() && !worker.has_left) {
      return Reply::format_error(
          Status::invalid_argument,
          "{} is live, with worker {} at {}. A process can replace a connected worker "
          "only in a job with a name",
          job.to_description(), worker_index, previous->get_peer_name());
    }
    if (job.name.empty() && worker.has_left && shard_.get_engine().get_shard_index() == 0) {
      if (std::ranges::all_of(scheduler_.get_workers(), &WorkerState::has_left))
        return Reply::from_error({Status::mismatch, "the job has ended"});
      if (must_wait_for_next_job(worker)) return std::nullopt;
    }
    if (has_active_task()) return std::nullopt;
    if (const Expected<> result = shard_.execute_request(worker_index, request); !result)
      return Reply::from_result(result);
    log_info(fmt::format("{} is worker {}", session.get_peer_name(), worker_index));
  }
  if (previous != nullptr && previous != &session)
    previous->terminate_session(
        fmt::format("{} has replaced worker {}", session.get_peer_name(), worker_index));
  session.set_worker_index(worker_index);
  return Reply{};
}

void Membership::check_job_has_ended() const {
  const Timeout idle_time = get_idle_time();
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    const WorkerState& worker = scheduler_.get_worker(i);
    if (worker.incarnation == 0 || worker.has_left) continue;
    const std::string job = scheduler_.get_config().options.to_description();
    if (const Session* session = find_session(i))
      throw_error("{} is live, with worker {} at {}", job, i, session->get_peer_name());
    if (idle_time < job_timeout_)
      throw_error("{} is live: worker {} has not left, and has {:.1f} s more to rejoin", job, i,
                  get_seconds(job_timeout_ - idle_time));
  }
}

// Shard 0 decides whether the job has ended. The others follow, as it is closed there first.
OptionalReply Membership::close_job(const Request& request) {
  bool is_open = false;
  Expected<> result = capture_error([&] {
    is_open = is_job_open(parse_json<CloseJobRequest>(request.payload).epoch);
    if (is_open && shard_.get_engine().get_shard_index() == 0) check_job_has_ended();
  });
  if (!result || !is_open) return Reply::from_result(result);
  if (has_active_task()) return std::nullopt;
  result = shard_.execute_request(-1, request);
  if (!result) return Reply::from_result(result);
  for (Session* session : sessions_) {
    if (session->get_worker_index() >= 0) session->terminate_session(kJobReplaced);
  }
  return Reply::from_result(result);
}

void Membership::check_job_config(const JobConfig& config) const {
  const ShardEngineOptions& engine = shard_.get_options().engine;
  if (std::ssize(config.shard_ids) != engine.shard_count)
    throw_error("cannot open a job for {} shards on shard {}/{}", config.shard_ids.size(),
                engine.shard_index, engine.shard_count);
  check_instance_id(config.shard_ids[engine.shard_index]);
  const std::int64_t epoch = scheduler_.get_config().epoch;
  if (config.epoch <= epoch) return;
  if (!scheduler_.is_closed() ||
      std::ssize(config.committed_transaction_counts) != scheduler_.get_worker_count()) {
    throw_error(
        "cannot open job {}: this shard has not closed job {}, so it is behind the others; --data "
        "may have been restored from an older backup",
        config.epoch, epoch);
  }
}

OptionalReply Membership::open_job(const Request& request) {
  JobConfig config;
  Expected<> result =
      capture_error([&] { check_job_config(config = parse_json<JobConfig>(request.payload)); });
  if (!result || config.epoch <= scheduler_.get_config().epoch) return Reply::from_result(result);

  // A transaction that any shard has committed may have been applied there.
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    const std::int64_t transaction_id = config.committed_transaction_counts[i];
    if (transaction_id == scheduler_.get_worker(i).last_committed_transaction_id) continue;
    if (has_active_task()) return std::nullopt;
    result = shard_.execute_request(
        i, {{.operation = Operation::commit, .transaction_id = transaction_id}});
    if (!result) return Reply::from_result(result);
  }
  if (has_active_task()) return std::nullopt;
  if (shard_.get_engine().get_shard_index() == 0)
    config.step_counts = shard_.find_step_counts(config.options);
  result = shard_.execute_request(-1, {{Operation::open_job}, serialize_json(config)});
  if (result) log_info(fmt::format("the job is now {:?}", config.options.to_description()));
  return Reply::from_result(result);
}

// If all workers were restarted, all repeat the barrier, and it must wait again. A worker that is
// disconnected may be about to restart too.
OptionalReply Membership::repeat_barrier(int worker_index) {
  std::vector<Session*> sessions(scheduler_.get_worker_count());
  for (Session* session : sessions_) {
    if (session->get_worker_index() >= 0) sessions[session->get_worker_index()] = session;
  }
  bool is_passed = false;
  bool have_all_arrived = true;
  for (int i = 0; i < std::ssize(sessions); ++i) {
    if (i == worker_index) continue;
    const WorkerState& other = scheduler_.get_worker(i);
    is_passed |= other.has_left || (other.is_past_last_barrier && sessions[i] != nullptr);
    const Request* request = sessions[i] != nullptr ? sessions[i]->get_current_request() : nullptr;
    have_all_arrived &=
        request != nullptr &&
        (request->header.operation == Operation::repeat_barrier || scheduler_.is_in_collective(i));
  }
  if (!is_passed && !have_all_arrived) return std::nullopt;
  const std::string outcome = is_passed ? kBarrierPassed : "";
  const Expected<> result =
      shard_.execute_request(worker_index, {{Operation::repeat_barrier}, outcome});
  return result ? Reply{.payload = outcome} : Reply::from_result(result);
}

std::string Membership::describe_wait(Session& session) const {
  switch (session.get_current_request()->header.operation) {
    case Operation::join:
      return "the end of the unnamed job that this worker has left; a job with a name can be "
             "rejoined at any time";
    case Operation::repeat_barrier:
      return "the other workers, at a barrier";
    default:
      return describe_ranks(scheduler_.get_awaited_workers(std::array{session.get_worker_index()}),
                            "worker");
  }
}

}  // namespace gradshard::detail
