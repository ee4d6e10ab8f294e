#pragma once

#include <string>

#include "server/durability/durable_shard.h"

namespace gradshard::detail {

/// In the text format of Prometheus.
std::string format_metrics(DurableShard& shard, const ShardStatus& status);

}  // namespace gradshard::detail
