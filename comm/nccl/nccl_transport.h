#pragma once

#include <memory>

#include "comm/job_transport.h"

// The build links either nccl_transport.cpp or nccl_stub.cpp.

namespace gradshard::detail {

/// Loads NCCL. Returns 0 in a build without it, or on a host without it.
int get_nccl_version();

/// Collective over the ranks of `job`, which bootstraps NCCL. Throws PeerError unless this rank has
/// exchanged a message with every other within `connect_timeout`. `timeout` is the cluster's.
std::unique_ptr<GroupedTransport> make_nccl_transport(JobTransport& job, Device gpu,
                                                      Timeout connect_timeout, Timeout timeout);

}  // namespace gradshard::detail
