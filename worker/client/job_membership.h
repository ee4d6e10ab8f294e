#pragma once

#include <vector>

#include "worker/client/session_client.h"

// How a client joins a service. docs/protocol.md has the order of the requests, and its reasons.

namespace gradshard::detail {

/// Shard 0 is queried last, so that it has every job and table that the others have. Only its
/// status lists tables.
std::vector<ShardStatus> get_shard_statuses(SessionClient& client, const StatusRequest& request);

/// Checks that the addresses are the shards of one service, and reads their tables. Unless the
/// client is read-only, it also joins `job` as worker `worker_index`: it opens the job if
/// necessary, replaces any earlier process that was this worker, and resolves that one's open
/// transaction.
void connect_to_service(SessionClient& client, Catalog& catalog, const JobOptions& job,
                        int worker_index);

}  // namespace gradshard::detail
