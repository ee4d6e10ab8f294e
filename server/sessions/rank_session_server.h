#pragma once

#include "comm/messenger.h"
#include "server/protocol/cluster_topology.h"
#include "server/protocol/shard_state.h"

namespace gradshard::detail {

/// Serves this rank's shard to the worker ranks, each in its own session, until all have left. On
/// any failure it notifies them and throws.
void serve_rank_sessions(Context& context, Messenger& messenger, const ClusterTopology& topology,
                         const JobOptions& job);

}  // namespace gradshard::detail
