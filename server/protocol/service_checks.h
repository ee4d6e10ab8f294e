#pragma once

#include <span>
#include <string>

#include "server/protocol/shard_state.h"

// Whether shards form one usable service. `addresses` has one element for each of `shards`. The
// functions throw InvalidArgument.

namespace gradshard::detail {

/// `shards` must be all of a service's, in order.
void check_shard_order(std::span<const ShardStatus> shards, std::span<const std::string> addresses);
/// Each of `shards` must have the instance id that the others' jobs were opened with.
void check_instance_ids(std::span<const ShardStatus> shards,
                        std::span<const std::string> addresses);
/// `later` are the same shards as `earlier`, queried after all of those.
void check_no_shard_is_behind(std::span<const ShardStatus> earlier,
                              std::span<const ShardStatus> later,
                              std::span<const std::string> addresses);

}  // namespace gradshard::detail
