#pragma once

#include <map>

#include "server/checkpoint/checkpoint_request.h"
#include "server/engine/shard_engine.h"
#include "server/storage/key_index.h"

namespace gradshard::detail {

/// Counts what a load adds to a shard, and holds that part of the memory budget while it lives. It
/// changes no table, so it can run before the load.
class LoadCapacity {
 public:
  /// Throws unless the dense tables that `request` creates fit. `request` must outlive this.
  LoadCapacity(ShardEngine& engine, const CheckpointRequest& request);

  /// Counts rows of a hashed table that belong to this shard, before they are written. Throws
  /// TableCapacityError.
  void add_keys(int saved_index, const Tensor& saved_rows);

 private:
  struct HashedTarget {
    explicit HashedTarget(const TableOptions& options)
        : options(options), empty_index(*options.hashed, Padding()) {}

    const TableOptions& options;
    KeyIndex empty_index;
    /// The table's index, if the load keeps its keys.
    const SlotIndex* retained_index = nullptr;
    bool enforces_memory_limit = true;
    std::int64_t byte_count = 0;  ///< With the keys that have been counted.
    IndexGrowth growth = {};
  };

  void reserve_new_tables();
  void add_hashed_target(int saved_index);
  IndexGrowth count_growth(int saved_index, const Tensor& saved_rows) const;
  void reserve_bytes(const TableOptions& table, std::int64_t bytes);

  ShardEngine& engine_;
  const CheckpointRequest& request_;
  MemoryReservation reservation_;
  std::int64_t freed_bytes_ = 0;  // Of the keys that the load removes, less those of the new ones.
  std::map<int, HashedTarget> targets_;  // By saved index.
};

}  // namespace gradshard::detail
