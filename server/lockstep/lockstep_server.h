#pragma once

#include "comm/messenger.h"
#include "server/lockstep/round_executor.h"
#include "server/lockstep/round_receiver.h"
#include "server/protocol/cluster_topology.h"

namespace gradshard::detail {

/// Serves a shard to all workers in lockstep: it receives a round, checks that the requests are one
/// collective call, executes it once, and replies to every worker.
class LockstepServer {
 public:
  LockstepServer(Context& context, Messenger& messenger, const ClusterTopology& topology,
                 Timeout timeout);

  /// Returns false, having served nothing, if all workers have left or none calls within
  /// `first_call_timeout`. On any failure it notifies the workers and throws, and cannot be used
  /// again. The caller must flush the replies, as it may have its own to receive in the same group.
  bool serve_round(Timeout first_call_timeout);
  /// That flush, for a dedicated server. Throws PeerError if a worker does not receive its rows.
  void flush_replies();

 private:
  void reply_to_round();
  void reply_to_pulls();
  void reply_to_state_pulls();
  void send_reply_header(int rank, const ReplyHeader& header);
  /// To the workers that have none yet.
  void send_replies(const Reply& reply);
  void wait_for_groups();

  Context& context_;
  Messenger& messenger_;
  int worker_count_;
  Timeout timeout_;
  RoundExecutor executor_;
  RoundReceiver receiver_;
  int replied_worker_count_ = 0;  // In this round.
};

}  // namespace gradshard::detail
