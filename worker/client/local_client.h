#pragma once

#include <optional>

#include "server/lockstep/round_executor.h"
#include "worker/client/round_client.h"

namespace gradshard::detail {

/// The client of a worker that is the entire cluster. It owns the shard, and sends no messages.
class LocalClient final : public RoundClient {
 public:
  LocalClient(Node& node, Catalog& catalog);

  /// A call runs when it is completed.
  void send_call(PendingCall& /*call*/) override { rethrow_failure(); }
  void leave_cluster(bool /*is_graceful*/) override { executor_.reset(); }

  ShardEngine* get_local_engine() override { return &executor_->get_engine(); }
  /// There is nothing to overlap, and direct calls of the engine must not overtake another.
  std::size_t get_max_calls_in_flight() const override { return 0; }

 private:
  void wait_for_replies(PendingCall& call) override;
  void pull_rows(const ShardedRows& rows);

  std::optional<RoundExecutor> executor_;
};

}  // namespace gradshard::detail
