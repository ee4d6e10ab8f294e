#pragma once

#include "server/engine/shard_engine.h"
#include "worker/client/pending_call.h"

// A rejected step changes nothing on any shard, so no key of a full table would ever expire. The
// worker therefore counts the rejections, and sends the count with its next step on that table.

namespace gradshard::detail {

/// Moves the counts of the step's tables from `catalog` into its payload.
void attach_rejected_step_counts(Catalog& catalog, PendingCall& step);
/// For a step that has been rejected. Moves the counts back, and adds this rejection.
void restore_rejected_step_counts(Catalog& catalog, const PendingCall& step);

/// Does both around `ShardEngine::prepare_batch`, for a step that needs no request.
Expected<PreparedBatch> prepare_local_step(ShardEngine& engine, Catalog& catalog,
                                           UpdateBatch batch);

}  // namespace gradshard::detail
