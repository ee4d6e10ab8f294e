#include "server/engine/table_inspection.h"

#include "core/base/throw_error.h"
#include "server/protocol/encoding.h"

namespace gradshard::detail {

InspectionRequest InspectionRequest::decode(std::string_view payload) {
  const std::vector<std::string> items = decode_string_list(payload, 3);
  const InspectionRequest request{parse_integer(items[0]), parse_integer(items[1]),
                                  parse_integer(items[2])};
  if (request.partition_count != 0 &&
      (request.partition_index < 0 || request.partition_index >= request.partition_count)) {
    throw_error("invalid inspect_table request: there is no partition {} of {}",
                request.partition_index, request.partition_count);
  }
  return request;
}

std::string InspectionRequest::encode() const {
  return encode_string_list({std::to_string(table_index), std::to_string(partition_index),
                             std::to_string(partition_count)});
}

std::string inspect_table(ShardEngine& engine, const InspectionRequest& request) {
  constexpr std::int64_t kMaxKeysPerPartition = 1 << 16;  // On average.
  Context& context = engine.get_context();
  ShardTable& table = engine.get_table(request.table_index);
  const SlotIndex& index = table.get_index();
  const InspectionHeader header{table.get_optimizer().read_step_count(context),
                                index.get_key_count() / kMaxKeysPerPartition + 1,
                                index.get_partitioning_id()};
  std::string payload(get_bytes(encode_record(context, header)));
  if (request.partition_count < header.min_partition_count) return payload;
  const auto records = index.list_partition(request.partition_index, request.partition_count);
  return payload += get_bytes(encode_records<KeyRecord>(context, records));
}

}  // namespace gradshard::detail
