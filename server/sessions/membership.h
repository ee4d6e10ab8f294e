#pragma once

#include <optional>
#include <vector>

#include "server/sessions/session.h"

namespace gradshard::detail {

/// A request's reply, or nothing while the request must wait.
using OptionalReply = std::optional<Reply>;

/// Decides which job a service has, and which session is each of its workers.
class Membership {
 public:
  /// A job stays live for `job_timeout` after its workers were last connected.
  Membership(DurableShard& shard, const std::vector<Session*>& sessions, Timeout job_timeout)
      : shard_(shard),
        scheduler_(shard.get_scheduler()),
        sessions_(sessions),
        job_timeout_(job_timeout) {}

  void record_activity(const Session& session) {
    if (session.get_worker_index() >= 0) last_connected_time_ = Clock::now();
  }

  OptionalReply join_job(Session& session, const Request& request);
  OptionalReply close_job(const Request& request);
  OptionalReply open_job(const Request& request);
  /// Decides whether a restarted worker's barrier is one that its predecessor has passed.
  OptionalReply repeat_barrier(int worker_index);
  /// What the session's current request is waiting for, if no task is active.
  std::string describe_wait(Session& session) const;

 private:
  bool has_active_task() const { return shard_.get_active_task_name() != nullptr; }
  Timeout get_idle_time() const {
    return std::chrono::duration_cast<Timeout>(Clock::now() - last_connected_time_);
  }
  Session* find_session(int worker_index) const;
  /// Whether a new process of a worker that has left must wait for the job to end.
  bool must_wait_for_next_job(const WorkerState& worker) const;
  bool is_job_open(std::int64_t epoch) const {
    return epoch == scheduler_.get_config().epoch && !scheduler_.is_closed();
  }
  /// The error is a mismatch if the client should start again with a new status.
  Expected<> check_join_is_current(const JoinRequest& join) const;
  // These throw InvalidArgument.
  void check_instance_id(std::uint64_t expected_id) const;
  void check_join_request(const JoinRequest& join, Access access) const;
  void check_job_has_ended() const;
  void check_job_config(const JobConfig& config) const;

  DurableShard& shard_;
  const TransactionScheduler& scheduler_;
  const std::vector<Session*>& sessions_;
  Timeout job_timeout_;
  Clock::time_point last_connected_time_ = Clock::now();
};

}  // namespace gradshard::detail
