#pragma once

#include <vector>

#include "server/sessions/admission_control.h"
#include "server/sessions/membership.h"

namespace gradshard::detail {

/// Serves a shard to its sessions, on one thread. It reads the requests that have arrived, executes
/// all that need not wait, syncs the log once, and only then sends the replies.
class Dispatcher {
 public:
  Dispatcher(DurableShard& shard, const SessionLimits& limits);

  /// The session must be removed before it is destroyed.
  void add_session(Session& session);
  void remove_session(Session& session);
  /// A suspended session costs no time. Requires `Session::is_awaiting_request`.
  void suspend_session(Session& session) { std::erase(active_sessions_, &session); }
  void resume_session(Session& session) { resumed_sessions_.push_back(&session); }
  int count_sessions(Access access) const;
  void stop_accepting_requests() { admission_.stop_admitting_requests(); }

  /// Returns whether it made progress, in which case another call may make more.
  bool process_requests();
  /// Whether `process_requests` has notices to send, even if no bytes arrive.
  bool has_waiting_request() const {
    return has_waiting_request_ || admission_.has_waiting_request();
  }
  ShardStatus get_status(Access access, const StatusRequest& request = {});

 private:
  /// Returns whether it has replied, or changed the shard.
  bool serve_session(Session& session);
  OptionalReply handle_request(Session& session, Request& request);
  OptionalReply handle_transaction(int worker_index, Request& request);
  Reply create_table(const Request& request);
  void send_wait_notices();
  void write_worker_status(ShardStatus& status) const;

  DurableShard& shard_;
  const TransactionScheduler& scheduler_;
  bool is_read_only_;
  std::vector<Session*> sessions_;
  std::vector<Session*> active_sessions_;
  std::vector<Session*> resumed_sessions_;  // Active from the next `process_requests`.
  AdmissionControl admission_;
  Membership membership_;
  bool has_waiting_request_ = false;
  Clock::time_point last_notice_time_ = Clock::now();
};

}  // namespace gradshard::detail
