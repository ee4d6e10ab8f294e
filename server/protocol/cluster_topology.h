#pragma once

namespace gradshard::detail {

/// The role of each rank. Workers have the first ranks, and dedicated servers the last.
struct ClusterTopology {
  int get_shard_rank(int shard_index) const {
    return has_dedicated_servers ? worker_count + shard_index : shard_index;
  }
  /// Negative if `rank` has no shard.
  int get_shard_index(int rank) const { return has_dedicated_servers ? rank - worker_count : rank; }

  int worker_count = 1;
  int shard_count = 1;
  bool has_dedicated_servers = false;
};

}  // namespace gradshard::detail
