#pragma once

#include <memory>

#include "comm/job_transport.h"
#include "worker/client/node.h"

namespace gradshard::detail {

using ConnectRanks =
    FunctionRef<std::unique_ptr<JobTransport>(Timeout timeout, GpuTransport requested_transport)>;

/// Collective. Checks that the ranks' options agree, and divides each host's cores and memory among
/// its ranks.
std::shared_ptr<Node> create_job_node(const ClusterOptions& options, ConnectRanks connect_ranks);

}  // namespace gradshard::detail
