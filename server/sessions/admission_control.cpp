#include "server/sessions/admission_control.h"

#include <algorithm>

namespace gradshard::detail {
namespace {

/// Returns the part of `request_memory` that a session's or a transaction's `bytes` take. Up to
/// 1 MiB takes none, so that small requests never wait.
std::int64_t get_shared_bytes(std::int64_t bytes) { return bytes > (1 << 20) ? bytes : 0; }

}  // namespace

std::int64_t AdmissionControl::get_request_memory(Access access) const {
  return access == Access::write ? limits_.request_memory : limits_.request_memory / 4;
}

std::int64_t AdmissionControl::get_max_request_bytes(Access access) const {
  return std::min(limits_.max_request_bytes, get_request_memory(access));
}

void AdmissionControl::check_request_is_allowed(Access access, const RequestHeader& header,
                                                std::int64_t bytes) const {
  constexpr std::int64_t kMaxReadOnlyPayloadBytes = 4096;
  const OperationTraits& traits = get_traits(header.operation);
  if (!traits.is_read_only && limits_.is_read_only)
    throw_error("this service serves a checkpoint read-only, and does not allow {}", traits.name);
  if (access != Access::write &&
      (!traits.is_read_only || header.payload_bytes > kMaxReadOnlyPayloadBytes)) {
    throw_error("the read-only token does not allow {}", traits.name);
  }
  if (const std::int64_t max_bytes = get_max_request_bytes(access); bytes > max_bytes)
    throw_error("a request of {} bytes exceeds this service's limit of {}", bytes, max_bytes);
}

bool AdmissionControl::admit_request(Session& session, const RequestHeader& header,
                                     std::int64_t bytes) {
  check_request_is_allowed(session.get_access(), header, bytes);
  if (!is_admitting_requests_) return false;
  const std::int64_t shared_bytes = get_shared_bytes(session.get_queued_bytes() + bytes);
  if (shared_bytes > limits_.max_request_bytes) return false;
  if (shared_bytes > 0) {
    auto request = std::ranges::find(queue_, &session, &WaitingRequest::session);
    if (request == queue_.end()) request = queue_.insert(request, {&session, false});
    const int worker_index = session.get_worker_index();
    request->is_blocked = is_waiting_for_workers(session) ||
                          (header.operation == Operation::step && worker_index >= 0 &&
                           scheduler_.is_at_staleness_bound(worker_index));
    const auto has_priority = [&](const WaitingRequest& earlier) {
      return earlier.session->get_access() == session.get_access() && !earlier.is_blocked &&
             !earlier.session->is_terminated();
    };
    if (std::any_of(queue_.begin(), request, has_priority) || !has_memory(*request, shared_bytes))
      return false;
  }
  remove_session(session);
  return true;
}

bool AdmissionControl::is_waiting_for_workers(const Session& session) const {
  const int worker_index = session.get_worker_index();
  return worker_index >= 0 && scheduler_.get_worker(worker_index).has_committed_transaction();
}

bool AdmissionControl::has_memory(const WaitingRequest& request, std::int64_t bytes) const {
  const Session& session = *request.session;
  const Access access = session.get_access();
  if (access == Access::write) bytes += get_open_transaction_bytes(session.get_worker_index());
  bool can_wait = request.is_blocked || session.get_queued_bytes() > 0;
  for (const Session* other : sessions_) {
    if (other == &session || other->get_access() != access) continue;
    const std::int64_t other_bytes = get_shared_bytes(other->get_held_bytes());
    bytes += other_bytes;
    can_wait |= other_bytes > 0 && !is_waiting_for_workers(*other);
  }
  return bytes <= get_request_memory(access) || !can_wait;
}

// A worker's own transaction is replaced or applied before its next is prepared.
std::int64_t AdmissionControl::get_open_transaction_bytes(int worker_index) const {
  std::int64_t bytes = 0;
  for (int i = 0; i < scheduler_.get_worker_count(); ++i) {
    const Request* open = i == worker_index ? nullptr : scheduler_.get_open_transaction(i);
    if (open != nullptr) bytes += get_shared_bytes(get_encoded_bytes(*open));
  }
  return bytes;
}

// The sum does not depend on the order of arrival, so neither does the outcome of the step.
Expected<> AdmissionControl::check_step_fits(int worker_index, const Request& step) const {
  const std::int64_t bytes = get_shared_bytes(get_encoded_bytes(step));
  if (bytes == 0 || scheduler_.get_config().options.consistency != Consistency::sync) return {};
  const std::int64_t total_bytes = bytes + get_open_transaction_bytes(worker_index);
  if (total_bytes <= limits_.request_memory) return {};
  return std::unexpected(RequestError{
      Status::out_of_memory,
      fmt::format("the workers' gradients take at least {} bytes, but --request-memory is {}",
                  total_bytes, limits_.request_memory)});
}

void AdmissionControl::remove_session(const Session& session) {
  std::erase_if(queue_, [&](const WaitingRequest& request) { return request.session == &session; });
}

void AdmissionControl::send_wait_notices(bool is_progressing) const {
  for (const WaitingRequest& request : queue_) {
    if (request.session->is_idle() && !request.session->is_terminated())
      request.session->send_wait_notice("free --request-memory", is_progressing);
  }
}

}  // namespace gradshard::detail
