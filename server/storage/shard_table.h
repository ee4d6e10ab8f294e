#pragma once

#include <gradshard/table_options.h>

#include <memory>
#include <vector>

#include "core/embedding/row_plan.h"
#include "server/storage/lazy_moments.h"
#include "server/storage/optimizer_state.h"
#include "server/storage/row_initializer.h"
#include "server/storage/row_store.h"
#include "server/storage/slot_index.h"

namespace gradshard::detail {

SlotLayout get_slot_layout(const TableOptions& options);
/// Describes how to plan `ids` of a table, grouped by the shards of `placement`.
inline PlanInput make_plan_input(const TableOptions& options, int table_index, const Tensor& ids,
                                 Placement placement = {}) {
  return {ids, options.rows, placement, table_index, false, false, options.hashed.has_value()};
}
/// `rows` are those of a hashed table's checkpoint.
KeyRecord get_key_record(const Tensor& rows, std::int64_t row_index);

/// One shard's part of a table: an index from ids to slots, and a store of those slots.
class ShardTable {
 public:
  /// Allocates and initializes a dense table's rows.
  ShardTable(Context& context, TableOptions options, Placement placement, int shard_index);

  const TableOptions& get_options() const { return options_; }
  Device get_device() const { return device_; }
  SlotLayout get_layout() const { return layout_; }
  SlotIndex& get_index() const { return *index_; }
  OptimizerState& get_optimizer() { return optimizer_; }

  std::int64_t get_byte_count(IndexGrowth growth = {}) const {
    return index_->get_byte_count(layout_.get_bytes(), growth);
  }
  /// Throws TableCapacityError if `growth` exceeds the table's own limits.
  void check_limits(IndexGrowth growth = {}) const;
  bool is_within_limits(IndexGrowth growth) const;
  /// Allocates what `growth` requires. Throws OutOfMemory.
  void reserve_growth(Context& context, IndexGrowth growth);
  /// Evicts expired keys, and frees the memory of all removed keys unless that is a small part.
  void release_unused_memory();

  // Kernels are launched for all tables at once, so these only return what they access. `ids` are
  // contiguous and on the table's device.
  ResidentRows pin_for_lookup(Context& context, const Tensor& ids) const;
  /// Also counts the step in the index, and initializes the rows that it admits.
  ResidentRows pin_for_step(Context& context, const Tensor& ids);
  TableView get_view(const ResidentRows& resident) const;
  const RowInitializer& get_initializer() const { return initializer_; }

  // These take distinct int64 `ids`, and tensors on any device.
  void assign_weights(Context& context, const Tensor& ids, const Tensor& weights);
  /// A row's optimizer state is its moments or its accumulator, in float32.
  void assign_optimizer_state(Context& context, const Tensor& ids, const Tensor& state);
  void read_optimizer_state(Context& context, const Tensor& ids, const Tensor& output) const;
  /// Each row of `counters` has the bits of a KeyRecord's two counts. No key gains or loses a row.
  void assign_key_counters(Context& context, const Tensor& ids, const Tensor& counters);
  /// From a checkpoint's arrays, with the optimizer state.
  void restore_slots(Context& context, const Tensor& ids, const SlotArrays& saved);
  /// From a checkpoint's rows, whose weights have `dtype`.
  void restore_weights(Context& context, const Tensor& ids, const Tensor& saved_rows, DType dtype);

  /// Whether a checkpoint has the table's slots as they are, so that `pin_range` can save and load
  /// them. Otherwise it has the results of `scan_rows`.
  bool is_saved_by_slot() const { return !index_->can_grow(); }
  /// With `AccessMode::read_write`, the caller must overwrite all of the slots.
  SlotArrays pin_range(std::int64_t first, std::int64_t end, AccessMode mode) const;
  /// Pins the slots for `write`, and then frees the memory of those that equal untouched ones.
  void overwrite_range(std::int64_t first, std::int64_t end,
                       FunctionRef<void(const SlotArrays&)> write) const;
  /// Fills `output` with the next keys' rows and records. `cursor` starts at 0.
  void scan_rows(Context& context, std::int64_t& cursor, const SlotArrays& output) const;

 private:
  ResidentRows pin_for_write(SlotSpan slots);
  /// Returns `ids` with kNoRow for each untouched slot that its row of `saved` would not change.
  /// `untouched_words` are what such a row starts with.
  Tensor skip_untouched_rows(Context& context, const Tensor& ids, const SlotArrays& saved,
                             std::span<const float> untouched_words) const;
  std::vector<float> make_untouched_row() const;
  /// Adds `ids` to the index. With `initializes`, it initializes their new slots.
  ResidentRows pin_for_assign(Context& context, const Tensor& ids,
                              std::span<const KeyRecord> records, bool initializes);
  PooledVector<KeyRecord> get_key_records(Context& context, const Tensor& saved_rows) const;
  void write_weights(Context& context, const ResidentRows& resident, const Tensor& weights,
                     DType dtype) const;

  TableOptions options_;
  SlotLayout layout_;
  Device device_;
  RowInitializer initializer_;
  OptimizerState optimizer_;
  std::unique_ptr<SlotIndex> index_;
  bool is_sparse_;  // Whether rows take no memory until they are written.
  std::unique_ptr<RowStore> store_;
  std::unique_ptr<LazyMoments> lazy_moments_;
};

}  // namespace gradshard::detail
