#pragma once

#include "worker/client/round_client.h"

namespace gradshard::detail {

/// Calls the shards in lockstep with all other workers. A rank that has a shard serves each round
/// as it completes its own call.
class LockstepClient final : public RoundClient {
 public:
  LockstepClient(Node& node, Catalog& catalog) : RoundClient(node, catalog) {}

  void send_call(PendingCall& call) override;
  void leave_cluster(bool is_graceful) override;
  /// Hands the node to its progress thread, which serves the round of `step` and receives the
  /// replies. `step` must be the only call in flight, and the caller must have left its
  /// StreamScope.
  void overlap_step(PendingCall& step);

 private:
  void wait_for_replies(PendingCall& call) override;
  void complete_round(PendingCall& call);
  void receive_reply_headers(PendingCall& call);
  void wait_until(const PendingCall& call, FunctionRef<bool()> is_done);

  bool has_partial_request_ = false;
};

}  // namespace gradshard::detail
