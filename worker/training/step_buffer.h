#pragma once

#include <span>
#include <vector>

#include "worker/client/sharded_rows.h"
#include "worker/training/planner.h"

namespace gradshard::detail {

struct BufferedPush {
  ShardedRows rows;
  /// If only a GPU has checked the ids: the `storage` of their plan, which starts with its status.
  Tensor plan_storage = {};
};

/// The merged gradients that a worker has pushed since its last step.
class StepBuffer {
 public:
  StepBuffer(Context& context, const Planner& planner)
      : context_(context), planner_(planner), pushes_(context.make_vector<BufferedPush>()) {}

  void add_push(BufferedPush push);
  /// Adds the gradients of a rejected step, ahead of later pushes.
  void restore_pushes(std::span<const ShardedRows> pushes);
  /// Likewise for a step that a GPU has cancelled, without the pushes that had an invalid id.
  void restore_valid_pushes(std::span<const BufferedPush> pushes);
  bool has_table(int table_index) const;
  /// Oldest first.
  std::span<const BufferedPush> get_pushes() const { return pushes_; }

  /// Returns one element for each table, in ascending order, with its pushes summed in their order.
  PooledVector<ShardedRows> sum_by_table();
  /// Likewise for those of the ascending `table_indices` that have pushes.
  PooledVector<ShardedRows> sum_by_table(std::span<const int> table_indices);

  /// `factor` is one float32 on any device.
  void scale_table(int table_index, const Tensor& factor);
  /// Removes and returns the pushes of some tables, in their order.
  PooledVector<BufferedPush> extract_tables(FunctionRef<bool(int table_index)> is_extracted);
  /// Keeps only the oldest `push_count` pushes.
  void truncate_pushes(std::size_t push_count);
  void clear() { truncate_pushes(0); }

 private:
  PooledVector<ShardedRows> sum_pushes(std::span<const BufferedPush*> selected);
  /// The result has duplicate rows, until `merge_rows`.
  ShardedRows concatenate_pushes(std::span<const BufferedPush* const> buffered_pushes);
  /// With one plan for all tables, which are on one device.
  void merge_rows(std::span<ShardedRows* const> tables, RowCountMode counting);

  Context& context_;
  const Planner& planner_;
  PooledVector<BufferedPush> pushes_;
  std::size_t restored_push_count_ = 0;    // They come first.
  std::vector<std::int64_t> push_counts_;  // For each table.
};

}  // namespace gradshard::detail
