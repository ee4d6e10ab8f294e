#pragma once

#include <vector>

#include "server/sessions/session.h"

namespace gradshard::detail {

/// By default there are none, as between the ranks of one job.
struct SessionLimits {
  static constexpr std::int64_t kUnlimited = INT64_MAX / 4;

  std::int64_t max_request_bytes = kUnlimited;
  /// For the large requests of clients that can write. Read-only clients have a quarter as much.
  std::int64_t request_memory = kUnlimited;
  Timeout job_timeout = kNoTimeout;  ///< See Membership.
  bool is_read_only = false;
};

/// Decides when a request may take memory.
///
/// Large requests are admitted in their order of arrival, once they fit `request_memory`. But the
/// memory of a *blocked* worker, one that waits for other workers, may be freed only after such a
/// request. So if only blocked workers hold memory, one request is admitted beyond the limit.
class AdmissionControl {
 public:
  /// `sessions` must include all that hold requests.
  AdmissionControl(const TransactionScheduler& scheduler, const std::vector<Session*>& sessions,
                   const SessionLimits& limits)
      : scheduler_(scheduler), sessions_(sessions), limits_(limits) {}

  std::int64_t get_max_request_bytes(Access access) const;
  /// As RequestReader::Admit.
  bool admit_request(Session& session, const RequestHeader& header, std::int64_t bytes);
  /// In `sync`, rejects a step that does not fit beside the other workers' parts of it.
  Expected<> check_step_fits(int worker_index, const Request& step) const;

  void remove_session(const Session& session);
  /// Requests whose rows have not begun to arrive are left unread.
  void stop_admitting_requests() { is_admitting_requests_ = false; }
  bool has_waiting_request() const { return !queue_.empty(); }
  void send_wait_notices(bool is_progressing) const;

 private:
  struct WaitingRequest {
    Session* session;
    bool is_blocked;
  };

  std::int64_t get_request_memory(Access access) const;
  void check_request_is_allowed(Access access, const RequestHeader& header,
                                std::int64_t bytes) const;
  bool is_waiting_for_workers(const Session& session) const;
  bool has_memory(const WaitingRequest& request, std::int64_t bytes) const;
  /// The shared memory that the open transactions of all but `worker_index` hold.
  std::int64_t get_open_transaction_bytes(int worker_index) const;

  const TransactionScheduler& scheduler_;
  const std::vector<Session*>& sessions_;
  SessionLimits limits_;
  std::vector<WaitingRequest> queue_;  // Oldest first.
  bool is_admitting_requests_ = true;
};

}  // namespace gradshard::detail
