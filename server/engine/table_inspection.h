#pragma once

#include <string>
#include <string_view>

#include "server/engine/shard_engine.h"

namespace gradshard::detail {

/// The payload of an `inspect_table`.
struct InspectionRequest {
  /// Throws InvalidArgument.
  static InspectionRequest decode(std::string_view payload);
  std::string encode() const;

  int table_index = 0;
  /// See `SlotIndex::list_partition`. With a `partition_count` of 0, no keys are listed.
  int partition_index = 0;
  int partition_count = 0;
};

/// The start of the reply, which continues with the partition's KeyRecords.
struct InspectionHeader {
  std::int64_t step_count = 0;
  /// A request with a lower `partition_count` gets no keys, which bounds the size of its reply.
  std::int64_t min_partition_count = 0;
  std::int64_t partitioning_id = 0;
};

/// Returns the reply's payload.
std::string inspect_table(ShardEngine& engine, const InspectionRequest& request);

}  // namespace gradshard::detail
