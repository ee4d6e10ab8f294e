#include "server/checkpoint/load_capacity.h"

#include <algorithm>

namespace gradshard::detail {
namespace {

std::int64_t get_hashed_memory_limit(const TableOptions& options) {
  return options.hashed->memory_limit.value_or(INT64_MAX);
}

}  // namespace

LoadCapacity::LoadCapacity(ShardEngine& engine, const CheckpointRequest& request)
    : engine_(engine), request_(request), reservation_(engine.get_capacity().create_reservation()) {
  std::vector<int> hashed_indices;
  for (int i = 0; i < std::ssize(request.target_indices); ++i) {
    if (request.is_selected(i) && request.manifest.tables[i].options.hashed)
      hashed_indices.push_back(i);
  }
  if (hashed_indices.empty() && !request.has_new_tables()) return;
  engine.get_capacity().recount_charges();  // Expired keys must not count.
  reserve_new_tables();                     // They are created before any keys are removed.
  for (const int saved_index : hashed_indices) add_hashed_target(saved_index);
}

void LoadCapacity::reserve_new_tables() {
  std::vector<Tensor> gpu_tables;  // A GPU has no budget, so all must be allocated at once.
  for (std::size_t i = 0; i < request_.target_indices.size(); ++i) {
    if (request_.target_indices[i] != CheckpointRequest::kNewTable) continue;
    const TableOptions options = request_.get_new_table_options(i);
    if (options.hashed) continue;
    const std::int64_t bytes =
        engine_.get_placement().get_slot_count(options.rows) * get_slot_layout(options).get_bytes();
    if (engine_.get_capacity().is_charged(options)) reserve_bytes(options, bytes);
    if (options.device.is_cuda())
      gpu_tables.push_back(Tensor::empty({bytes}, DType::byte, options.device));
  }
}

void LoadCapacity::add_hashed_target(int saved_index) {
  const TableOptions& saved = request_.manifest.tables[saved_index].options;
  const int table_index = request_.target_indices[saved_index];
  const ShardTable* table = table_index >= 0 ? &engine_.get_table(table_index) : nullptr;
  const TableOptions& options = table != nullptr ? table->get_options() : saved;
  HashedTarget& target = targets_.try_emplace(saved_index, options).first->second;
  if (table != nullptr && request_.get_extent(saved_index).has_optimizer_state) {
    freed_bytes_ += table->get_byte_count();
  } else if (table != nullptr && table->get_index().get_key_count() > 0) {
    target.retained_index = &table->get_index();
    target.byte_count = table->get_byte_count();
    return;
  }
  // A shard held these keys under the same limit, even if they were slightly over it.
  target.enforces_memory_limit =
      request_.manifest.get_shard_count() != engine_.get_placement().get_shard_count() ||
      get_hashed_memory_limit(saved) > get_hashed_memory_limit(options) ||
      get_slot_layout(saved).get_bytes() < get_slot_layout(options).get_bytes();
}

IndexGrowth LoadCapacity::count_growth(int saved_index, const Tensor& saved_rows) const {
  const HashedTarget& target = targets_.at(saved_index);
  const bool restores_state = request_.get_extent(saved_index).has_optimizer_state;
  const std::int64_t evict_after = target.options.hashed->evict_after.value_or(INT64_MAX);
  auto retained_candidates = engine_.get_context().make_vector<std::int64_t>();
  IndexGrowth growth;
  for (std::int64_t i = 0; i < saved_rows.size(0); ++i) {
    const KeyRecord record = get_key_record(saved_rows, i);
    if (restores_state ? record.idle_step_count >= evict_after : record.admission_count != 0)
      continue;
    ++growth.key_count;
    if (record.admission_count <= 0) ++growth.row_count;
    if (target.retained_index != nullptr) retained_candidates.push_back(record.key);
  }
  if (target.retained_index == nullptr) return growth;
  return target.retained_index->count_growth(retained_candidates, true);
}

void LoadCapacity::add_keys(int saved_index, const Tensor& saved_rows) {
  const IndexGrowth added = count_growth(saved_index, saved_rows);
  if (added.is_zero() || !engine_.get_capacity().get_policy().limits_growth) return;
  HashedTarget& target = targets_.at(saved_index);
  const auto get_growth_bytes = [&] {
    return target.empty_index.get_byte_count(get_slot_layout(target.options).get_bytes(),
                                             target.growth);
  };
  const std::int64_t previous_bytes = get_growth_bytes();
  target.growth.key_count += added.key_count;
  target.growth.row_count += added.row_count;
  const std::int64_t added_bytes = get_growth_bytes() - previous_bytes;
  target.byte_count += added_bytes;

  const SlotIndex& index =
      target.retained_index != nullptr ? *target.retained_index : target.empty_index;
  if (!index.can_address(target.growth))
    throw_error<TableCapacityError>(
        "table '{}' does not fit: a shard would exceed the maximum number of rows",
        target.options.name);
  const std::int64_t memory_limit = get_hashed_memory_limit(target.options);
  if (target.enforces_memory_limit && target.byte_count > memory_limit)
    throw_error<TableCapacityError>(
        "table '{}' does not fit: a shard requires at least {} bytes, but memory_limit is {}",
        target.options.name, target.byte_count, memory_limit);
  reserve_bytes(target.options, added_bytes);
}

void LoadCapacity::reserve_bytes(const TableOptions& table, std::int64_t bytes) {
  const std::int64_t reused_bytes = std::min(bytes, freed_bytes_);
  freed_bytes_ -= reused_bytes;
  if (reservation_.try_add_bytes(bytes - reused_bytes)) return;
  throw_error<TableCapacityError>(
      "table '{}' does not fit: a shard requires at least {} more bytes, but {}", table.name,
      bytes - reused_bytes, reservation_.get_budget().describe_available_bytes());
}

}  // namespace gradshard::detail
