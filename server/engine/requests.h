#pragma once

#include <span>

#include "server/engine/shard_engine.h"
#include "server/protocol/reply.h"
#include "server/protocol/request.h"

// Runs the protocol's requests on an engine. Where there are several, they are those of all workers
// that take part in one call, in the workers' order.

namespace gradshard::detail {

/// The call that `request` stands for, with its tables.
std::string describe_request(ShardEngine& engine, const Request& request);

/// Throws InvalidArgument unless the rows of a request with tables are valid in a job of
/// `worker_count`. It trusts only the sizes, which RequestReader has checked.
void validate_rows(ShardEngine& engine, const Request& request, int worker_count);

/// Returns an error if any of `requests` is an `abort`, or if they
/// are not the same call. All shards get the same result.
Reply check_collective_call(ShardEngine& engine, std::span<const Request> requests);

/// Whether preparing `request` can fail on some shards and not on others.
bool can_exceed_capacity(ShardEngine& engine, const Request& request);

/// For a request without tables, the batch is empty.
UpdateBatch make_update_batch(Context& context, const Request& request, int worker_count);

/// For a round of `assign` or `reserve_keys`: the most rows that any worker has in all rounds.
std::int64_t get_assign_row_count(std::span<const Request> requests);

/// An upper estimate of the bytes that this shard receives in all of a worker's rounds, if
/// `request` is an `assign` with `has_more_rows`.
std::int64_t estimate_assign_bytes(ShardEngine& engine, const Request& request);

/// Applies a request with tables or an `all_gather` that has been checked and prepared. A GPU may
/// still be receiving the rows: `wait_for_rows` waits for its stream, with a timeout.
Reply apply_requests(ShardEngine& engine, std::span<const Request> requests,
                     std::span<const PreparedBatch> batches, FunctionRef<void()> wait_for_rows);

}  // namespace gradshard::detail
