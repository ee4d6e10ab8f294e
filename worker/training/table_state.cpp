#include "worker/training/table_state.h"

#include <algorithm>

#include "server/engine/table_inspection.h"
#include "worker/training/input_checks.h"

namespace gradshard::detail {
namespace {

/// Returns each shard's reply.
std::vector<std::string> request_inspection(const TrainingContext& worker, const char* call_name,
                                            const InspectionRequest& request) {
  const CatalogEntry& table = worker.catalog.get_entry(request.table_index);
  table.check_fully_loaded();
  const auto call = worker.queue.create_call(Operation::inspect_table);
  call->description = fmt::format("{} on '{}'", call_name, table.options.name);
  call->payload = request.encode();
  worker.queue.start_call(call);
  worker.queue.finish_call(*call);
  return std::move(call->reply_payloads);
}

/// Returns nothing if the listing must start again, with the new `partition_count`: because the
/// partitions are too large, or because a shard has restarted and divides its keys differently.
std::optional<std::vector<KeyRecord>> try_list_partitions(const TrainingContext& worker,
                                                          int table_index, int& partition_count) {
  std::vector<KeyRecord> records;
  std::vector<std::int64_t> partitioning_ids;
  for (int partition_index = 0; partition_index < partition_count; ++partition_index) {
    const auto replies =
        request_inspection(worker, "list_keys", {table_index, partition_index, partition_count});
    for (std::size_t shard_index = 0; const std::string& reply : replies) {
      const auto header = decode_record<InspectionHeader>(reply);
      if (header.min_partition_count > partition_count) {
        partition_count = static_cast<int>(2 * header.min_partition_count);
        return std::nullopt;
      }
      if (partition_index == 0) partitioning_ids.push_back(header.partitioning_id);
      if (header.partitioning_id != partitioning_ids.at(shard_index++)) return std::nullopt;
      for (std::size_t offset = sizeof header; offset < reply.size(); offset += sizeof(KeyRecord))
        records.push_back(decode_record<KeyRecord>(reply, offset));
    }
  }
  return records;
}

}  // namespace

Tensor read_optimizer_state(const TrainingContext& worker, int table_index, const Tensor& ids) {
  Context& context = worker.context;
  const CatalogEntry& table = worker.catalog.get_entry(table_index);
  const std::int64_t state_dim = get_optimizer_state_dim(table.options);
  const auto allocate_state = [&](std::int64_t row_count) {
    return context.allocate_tensor({row_count, state_dim}, DType::float32, Device::cpu());
  };
  RowPlan plan;
  ShardedRows rows = worker.queue.make_empty_rows(table_index);
  // A worker whose input is rejected must still take part in the call.
  const Expected<> validation = capture_error([&] {
    check_ids(table, ids);
    PlanInput input = worker.planner.make_input(table_index, ids);
    input.needs_inverse_index = true;
    plan = worker.planner.plan_and_count({&input, 1}, Device::cpu()).front();
    rows = {table_index, plan.rows, allocate_state(plan.rows.numel()), plan.bounds};
  });
  if (state_dim > 0) {
    const auto call = worker.queue.create_call(Operation::pull);
    call->header.flags.selects_optimizer_state = true;
    call->tables.push_back(rows);
    worker.queue.start_call(call);
    worker.queue.finish_call(*call);
  }
  if (!validation) throw_status_error(validation.error());

  Tensor state = allocate_state(ids.numel());
  if (state.numel() == 0) return state;
  const GatherKernelArgs args = make_gather_args(plan.inverse, rows.values, state);
  context.get_backend(Device::cpu()).gather_rows({&args, 1});
  return state;
}

std::int64_t read_table_step_count(const TrainingContext& worker, int table_index) {
  const auto replies = request_inspection(worker, "read_step_count", {table_index});
  return decode_record<InspectionHeader>(replies.at(0)).step_count;
}

void set_table_step_count(const TrainingContext& worker, int table_index, std::int64_t step_count) {
  RequestQueue& queue = worker.queue;
  const CatalogEntry& table = worker.catalog.get_entry(table_index);
  queue.get_client().check_can_write("set a step count");
  table.check_fully_loaded();
  if (step_count < 0 || step_count > kMaxTableStepCount)
    throw_table_error(table, fmt::format("step_count must be from 0 to {}, not {}",
                                         kMaxTableStepCount, step_count));
  const auto call = queue.create_call(Operation::set_step_count);
  call->payload = encode_table_parameters({&step_count, 1});
  call->tables.push_back(queue.make_empty_rows(table_index));
  queue.start_call(call);
  queue.finish_call(*call);
}

std::vector<KeyRecord> read_key_records(const TrainingContext& worker, int table_index) {
  for (int partition_count = 1;;) {
    if (auto records = try_list_partitions(worker, table_index, partition_count)) {
      std::ranges::sort(*records, {}, &KeyRecord::key);
      return *std::move(records);
    }
  }
}

}  // namespace gradshard::detail
