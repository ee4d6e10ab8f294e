#include "server/storage/shard_table.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/base/throw_error.h"
#include "server/protocol/table_spec.h"
#include "server/storage/key_index.h"
#include "server/storage/memory_budget.h"
#include "server/storage/memory_row_store.h"

namespace gradshard::detail {
namespace {

std::unique_ptr<SlotIndex> create_index(const TableOptions& options, Placement placement) {
  if (options.hashed) return std::make_unique<KeyIndex>(*options.hashed, get_padding(options));
  return std::make_unique<DenseIndex>(options.rows, placement);
}

std::int64_t get_memory_limit(const TableOptions& options) {
  return options.hashed.and_then(&Hashed::memory_limit).value_or(INT64_MAX);
}

/// Copies `column_count` elements from each row of `values` to its slot in `target`.
// NOLINTNEXTLINE(readability-non-const-parameter): the kernel writes `target`
void scatter_rows(Context& context, const Tensor& values, DType values_dtype, float* target,
                  std::int64_t target_stride, DType target_dtype, const SlotSpan& indices,
                  std::int64_t column_count) {
  context.get_backend(values.device())
      .for_each_element(AssignRows{static_cast<const std::int64_t*>(indices.values.data),
                                   values.data<float>(), target, target_stride, values.strides()[0],
                                   indices.placement, values_dtype, target_dtype},
                        indices.size, column_count);
}

}  // namespace

SlotLayout get_slot_layout(const TableOptions& options) {
  const auto kind = static_cast<OptimizerKind>(options.optimizer.index());
  return {get_row_word_count(kind, options.dtype, options.dim),
          kind == OptimizerKind::rowwise_adagrad};
}

KeyRecord get_key_record(const Tensor& rows, std::int64_t row_index) {
  KeyRecord record;
  std::memcpy(static_cast<void*>(&record),
              rows.data<float>() + (row_index + 1) * rows.size(1) - kKeyRecordWords, sizeof record);
  return record;
}

ShardTable::ShardTable(Context& context, TableOptions options, Placement placement, int shard_index)
    : options_(std::move(options)),
      layout_(get_slot_layout(options_)),
      device_(context.get_backend(options_.device).get_device()),
      initializer_(options_),
      optimizer_(context, options_, initializer_.get_seed()),
      index_(create_index(options_, placement)),
      is_sparse_(device_.is_cpu() && !index_->can_grow() && initializer_.has_zero_weights()),
      store_(std::make_unique<MemoryRowStore>(layout_, device_, is_sparse_)) {
  const std::int64_t slot_count = index_->get_slot_count();
  store_->reserve_slots(context, slot_count);
  if (!is_sparse_) {
    initializer_.initialize_shard(context, pin_range(0, slot_count, AccessMode::read_write).rows,
                                  placement, shard_index);
  } else if (!initializer_.has_zero_moments()) {
    lazy_moments_ = std::make_unique<LazyMoments>(make_untouched_row(), slot_count);
  }
}

std::vector<float> ShardTable::make_untouched_row() const {
  std::vector<float> row(layout_.row_word_count);
  initializer_.write_moments(row.data());
  return row;
}

bool ShardTable::is_within_limits(IndexGrowth growth) const {
  return get_byte_count(growth) <= get_memory_limit(options_) && index_->can_address(growth);
}

void ShardTable::check_limits(IndexGrowth growth) const {
  if (is_within_limits(growth)) return;
  if (!index_->can_address(growth))
    throw_error<TableCapacityError>("table '{}' is full: a shard has the maximum number of rows",
                                    options_.name);
  throw_error<TableCapacityError>(
      "table '{}' is full: with {} more keys, a shard requires {} bytes, but memory_limit is {}",
      options_.name, growth.key_count, get_byte_count(growth), get_memory_limit(options_));
}

void ShardTable::reserve_growth(Context& context, IndexGrowth growth) {
  index_->reserve_ids(growth.key_count);
  store_->reserve_slots(context, index_->get_slot_count() + growth.row_count);
}

// Compacting takes time linear in the table, so it waits until a sixteenth of that is free.
void ShardTable::release_unused_memory() {
  index_->evict_expired_keys();
  const std::int64_t slot_count = index_->get_slot_count();
  const std::int64_t free_bytes = (slot_count - index_->get_row_count()) * layout_.get_bytes();
  if (free_bytes > get_byte_count() / 16) {
    const auto [rows, accumulators] = store_->pin_range(0, slot_count, AccessMode::read_write);
    auto* words = rows.mutable_data<float>();
    auto* sums = accumulators.mutable_data<float>();
    const std::int64_t width = layout_.row_word_count;
    index_->compact_slots([&](std::int64_t source, std::int64_t target) {
      std::copy_n(words + source * width, width, words + target * width);
      if (layout_.has_accumulator) sums[target] = sums[source];
    });
  }
  store_->discard_slots(index_->get_slot_count());
}

ResidentRows ShardTable::pin_for_write(SlotSpan slots) {
  if (!lazy_moments_) return store_->pin_rows(std::move(slots), AccessMode::read_write);
  ResidentRows resident = store_->pin_rows(slots, AccessMode::read_write);
  lazy_moments_->initialize_slots(slots, resident);
  return resident;
}

SlotArrays ShardTable::pin_range(std::int64_t first, std::int64_t end, AccessMode mode) const {
  SlotArrays arrays = store_->pin_range(first, end, mode);
  if (!lazy_moments_) return arrays;
  if (mode == AccessMode::read)
    return {lazy_moments_->copy_range(first, arrays.rows), arrays.accumulators};
  lazy_moments_->mark_initialized(first, arrays.rows);
  return arrays;
}

void ShardTable::overwrite_range(std::int64_t first, std::int64_t end,
                                 FunctionRef<void(const SlotArrays&)> write) const {
  const SlotArrays arrays = pin_range(first, end, AccessMode::read_write);
  write(arrays);
  if (lazy_moments_) lazy_moments_->reset_initial_slots(first, arrays.rows);
  store_->trim_range(first, end);
}

ResidentRows ShardTable::pin_for_lookup(Context& context, const Tensor& ids) const {
  return store_->pin_rows(index_->find_slots(context, ids), AccessMode::read);
}

ResidentRows ShardTable::pin_for_step(Context& context, const Tensor& ids) {
  NewRows new_rows(context);
  SlotSpan slots = index_->record_step(context, ids, new_rows);
  // Only a load since `reserve_growth` can have used the reserved slots.
  if (!new_rows.slots.empty()) store_->reserve_slots(context, index_->get_slot_count());
  initializer_.initialize_slots(context, *store_, layout_, new_rows);
  return pin_for_write(std::move(slots));
}

TableView ShardTable::get_view(const ResidentRows& resident) const {
  // An index that has missing rows gives the padding id none.
  const bool skips_padding = !resident.indices.may_have_missing_rows;
  return {.rows = resident.rows,
          .accumulators = resident.accumulators,
          .step_state = optimizer_.get_kernel_state(),
          .padding_id = skips_padding ? options_.padding_id.value_or(kNoRow) : kNoRow,
          .placement = resident.indices.placement,
          .optimizer_kind = static_cast<OptimizerKind>(options_.optimizer.index()),
          .dtype = options_.dtype,
          .slot_count = resident.row_count};
}

ResidentRows ShardTable::pin_for_assign(Context& context, const Tensor& ids,
                                        std::span<const KeyRecord> records, bool initializes) {
  const Tensor device_ids = context.make_contiguous(ids, device_);
  NewRows new_rows(context);
  SlotSpan slots = index_->insert_ids(context, device_ids, records, new_rows);
  if (!slots.owner) slots.owner = device_ids.owner();
  store_->reserve_slots(context, index_->get_slot_count());
  if (initializes) initializer_.initialize_slots(context, *store_, layout_, new_rows);
  return pin_for_write(std::move(slots));
}

Tensor ShardTable::skip_untouched_rows(Context& context, const Tensor& ids, const SlotArrays& saved,
                                       std::span<const float> untouched_words) const {
  if (!is_sparse_) return ids;
  Tensor result = context.allocate_tensor(ids.shape(), DType::int64, device_);
  context.copy_tensor(ids, result);
  const Tensor rows = context.make_contiguous(saved.rows, device_);
  const Tensor accumulators = context.make_contiguous(saved.accumulators, device_);
  const ResidentRows resident = pin_for_lookup(context, result);
  const auto is_zero = [](const float* words, std::size_t count) {
    return is_all_zeros(std::as_bytes(std::span(words, count)));
  };
  const std::int64_t saved_width = rows.size(1);
  for (std::int64_t i = 0; i < ids.numel(); ++i) {
    const float* row = rows.data<float>() + i * saved_width;
    if (std::memcmp(row, untouched_words.data(), untouched_words.size_bytes()) != 0) continue;
    const std::int64_t slot = resident.indices.placement.get_slot(resident.indices.values[i]);
    const bool is_untouched = lazy_moments_ ? !lazy_moments_->is_initialized(slot)
                                            : is_zero(resident.rows + slot * layout_.row_word_count,
                                                      layout_.row_word_count);
    const bool keeps_accumulator =
        accumulators.numel() == 0 ||
        (is_zero(accumulators.data<float>() + i, 1) && is_zero(resident.accumulators + slot, 1));
    if (is_untouched && keeps_accumulator) result.mutable_data<std::int64_t>()[i] = kNoRow;
  }
  return result;
}

PooledVector<KeyRecord> ShardTable::get_key_records(Context& context,
                                                    const Tensor& saved_rows) const {
  auto records = context.make_vector<KeyRecord>();
  if (!is_saved_by_slot()) records.resize(saved_rows.size(0));
  for (std::int64_t i = 0; i < std::ssize(records); ++i) records[i] = get_key_record(saved_rows, i);
  return records;
}

void ShardTable::write_weights(Context& context, const ResidentRows& resident,
                               const Tensor& weights, DType dtype) const {
  scatter_rows(context, context.make_contiguous(weights, device_), dtype, resident.rows,
               layout_.row_word_count, options_.dtype, resident.indices, options_.dim);
}

void ShardTable::assign_weights(Context& context, const Tensor& ids, const Tensor& weights) {
  write_weights(context, pin_for_assign(context, ids, {}, true), weights, DType::float32);
}

void ShardTable::assign_optimizer_state(Context& context, const Tensor& ids, const Tensor& state) {
  if (ids.numel() == 0) return;
  const ResidentRows resident = pin_for_assign(context, ids, {}, true);
  float* moments = resident.rows + get_weight_word_count(options_.dtype, options_.dim);
  const bool has_accumulator = layout_.has_accumulator;
  scatter_rows(context, context.make_contiguous(state, device_), DType::float32,
               has_accumulator ? resident.accumulators : moments,
               has_accumulator ? 1 : layout_.row_word_count, DType::float32, resident.indices,
               state.size(1));
}

void ShardTable::read_optimizer_state(Context& context, const Tensor& ids,
                                      const Tensor& output) const {
  const std::int64_t count = ids.numel();
  if (count == 0) return;
  const Tensor device_ids = context.make_contiguous(ids, device_);
  const SlotSpan slots = index_->find_slots(context, device_ids);
  const std::int64_t width = layout_.row_word_count;
  const Tensor rows = context.allocate_tensor({count, width}, DType::float32, Device::cpu());
  const Tensor accumulators = context.allocate_tensor({count}, DType::float32, Device::cpu());
  store_->copy_rows(context, slots, {rows, accumulators});
  if (layout_.has_accumulator) return context.copy_tensor(accumulators.reshape({count, 1}), output);

  // Rows that were never written read as zeros.
  for (std::int64_t i = 0; i < count && (lazy_moments_ || slots.may_have_missing_rows); ++i) {
    const bool is_written =
        lazy_moments_ ? lazy_moments_->is_initialized(slots.placement.get_slot(slots.values[i]))
                      : slots.values[i] != kNoRow;
    if (!is_written) initializer_.write_moments(rows.mutable_data<float>() + i * width);
  }
  const std::int64_t first_moment = get_weight_word_count(options_.dtype, options_.dim);
  context.copy_tensor(rows.transpose(0, 1).slice(first_moment, width).transpose(0, 1), output);
}

void ShardTable::assign_key_counters(Context& context, const Tensor& ids, const Tensor& counters) {
  const Tensor keys = context.make_contiguous(ids, device_);
  const Tensor words = context.make_contiguous(counters, device_);
  const SlotSpan slots = index_->find_slots(context, keys);
  auto records = context.make_vector<KeyRecord>();
  for (std::int64_t i = 0; i < keys.numel(); ++i) {
    std::array<std::int32_t, 2> counts;
    std::memcpy(counts.data(), words.data<float>() + counts.size() * i, sizeof counts);
    const bool would_get_row = slots.values[i] == kNoRow && counts[1] <= 0;
    records.push_back(
        {keys.data<std::int64_t>()[i], counts[0], would_get_row ? KeyRecord::kSkipped : counts[1]});
  }
  pin_for_assign(context, keys, records, false);
}

void ShardTable::restore_weights(Context& context, const Tensor& ids, const Tensor& saved_rows,
                                 DType dtype) {
  // A key that was not admitted has no weights.
  auto records = get_key_records(context, saved_rows);
  for (KeyRecord& record : records) {
    record.idle_step_count = 0;
    if (record.admission_count != 0) record.admission_count = KeyRecord::kSkipped;
  }
  const std::vector<float> zeros(get_weight_word_count(dtype, options_.dim));
  const Tensor changed_ids = skip_untouched_rows(context, ids, {saved_rows, {}}, zeros);
  write_weights(context, pin_for_assign(context, changed_ids, records, true), saved_rows, dtype);
}

void ShardTable::restore_slots(Context& context, const Tensor& ids, const SlotArrays& saved) {
  const Tensor changed_ids = skip_untouched_rows(context, ids, saved, make_untouched_row());
  const ResidentRows resident =
      pin_for_assign(context, changed_ids, get_key_records(context, saved.rows), false);
  const auto copy_words = [&](const Tensor& words, float* target, std::int64_t word_count) {
    scatter_rows(context, context.make_contiguous(words, device_), DType::float32, target,
                 word_count, DType::float32, resident.indices, word_count);
  };
  copy_words(saved.rows, resident.rows, layout_.row_word_count);
  if (layout_.has_accumulator) copy_words(saved.accumulators, resident.accumulators, 1);
}

void ShardTable::scan_rows(Context& context, std::int64_t& cursor, const SlotArrays& output) const {
  const std::int64_t count = output.rows.size(0);
  auto records = context.make_vector<KeyRecord>();
  auto slots = context.make_vector<std::int64_t>();
  records.resize(count);
  slots.resize(count);
  index_->scan_keys(cursor, records, slots);
  const Tensor rows = output.rows.strided({count, layout_.row_word_count}, output.rows.strides());
  store_->copy_rows(context, {{slots.data()}, count, index_->get_slot_count(), Placement(), true},
                    {rows, output.accumulators});
  for (std::int64_t i = 0; i < count; ++i) {
    float* row = output.rows.mutable_data<float>() + i * output.rows.size(1);
    std::memcpy(row + layout_.row_word_count, &records[i], sizeof(KeyRecord));
  }
}

}  // namespace gradshard::detail
