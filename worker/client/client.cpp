#include "worker/client/client.h"

#include "core/kernels/cuda/runtime.h"
#include "worker/client/local_client.h"
#include "worker/client/lockstep_client.h"
#include "worker/client/session_client.h"

namespace gradshard::detail {

std::unique_ptr<Client> Client::create(Node& node, Catalog& catalog) {
  switch (node.get_mode()) {
    case ClusterMode::local:
      return std::make_unique<LocalClient>(node, catalog);
    case ClusterMode::lockstep:
      return std::make_unique<LockstepClient>(node, catalog);
    default:
      return std::make_unique<SessionClient>(node, catalog);
  }
}

void Client::complete_call(PendingCall& call) {
  const gpu::ProfileRange range("gradshard receive");
  run_or_abort_cluster([&] { wait_for_replies(call); });
  call.throw_if_rejected(catalog_, step_count_ + 1);
  // Only a session's replies have the count.
  if (call.step_count < 0)
    call.step_count = step_count_ + (call.header.operation == Operation::step ? 1 : 0);
  step_count_ = call.step_count;
}

void Client::run_call(PendingCall& call) {
  send_call(call);
  complete_call(call);
}

bool Client::is_read_only() const {
  return node_.get_service() != nullptr && node_.get_service()->access == Access::read;
}

void Client::check_can_write(const char* action) const {
  if (is_read_only()) throw_error("a read-only client cannot {}", action);
}

void Client::run_or_abort_cluster(FunctionRef<void()> body) {
  rethrow_failure();
  try {
    body();
  } catch (...) {
    failure_ = std::current_exception();
    node_.get_messenger().abort_transfers();
    throw;
  }
}

}  // namespace gradshard::detail
