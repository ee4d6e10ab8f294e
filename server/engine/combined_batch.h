#pragma once

#include <span>

#include "server/engine/shard_engine.h"

namespace gradshard::detail {

/// Several workers' gradients as one update for each table. Their rows are concatenated and planned
/// like any ids with duplicates. The sort is stable, so they are summed in the workers' order.
class CombinedBatch {
 public:
  CombinedBatch(ShardEngine& engine, std::span<const PreparedBatch> batches);

  std::span<const TableUpdate> get_updates() const { return updates_; }

 private:
  PooledVector<TableUpdate> updates_;
  PooledVector<RowPlan> plans_;
};

}  // namespace gradshard::detail
