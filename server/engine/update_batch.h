#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <memory_resource>
#include <optional>
#include <span>

#include "core/embedding/row_plan.h"

namespace gradshard::detail {

/// One worker's change to one table. Tensors may be on any device, unless there is a `plan`.
struct TableUpdate {
  /// For a hashed table, once the update is prepared.
  std::span<const std::int64_t> get_host_ids() const {
    return {ids.data<std::int64_t>(), static_cast<std::size_t>(ids.numel())};
  }

  int table_index = 0;
  double learning_rate = 0;
  Tensor ids;  ///< Int64, distinct, and of this shard.
  /// Weights or gradients: a row for each id, or what `plan` sums.
  SumInput values;
  /// For gradients that are not merged yet, so that merging and updating are one pass. Its rows are
  /// `ids`. Only the sole batch of a step may have one, which must outlive the batch.
  const RowPlan* plan = nullptr;
  /// False while only a GPU knows whether an invalid id has cancelled the push.
  bool is_known_pushed = true;
  DType wire = DType::float32;  ///< A GPU rounds each sum to this.
  /// The steps that the table has rejected as full since this worker's last. They count toward its
  /// `evict_after` when this step is applied, so that a full table recovers.
  std::int64_t rejected_step_count = 0;
  std::optional<double> beta1 = {};  ///< For Adam. By default, that of the table's options.
};

enum class UpdateKind : std::uint8_t {
  step,
  assign,
  /// Has no values. It holds the capacity for its ids until an assign writes them.
  reserve_keys,
  assign_optimizer_state,
  assign_key_counters,
  erase_keys,
  /// Has gradients, and changes nothing.
  compute_norms,
};

/// One worker's part of an update.
struct UpdateBatch {
  bool can_add_keys() const {
    return kind != UpdateKind::erase_keys && kind != UpdateKind::compute_norms;
  }

  PooledVector<TableUpdate> tables;  ///< Each at most once.
  UpdateKind kind = UpdateKind::step;
  float gradient_scale = 1;
  /// Whether a step is applied alone, and not as one step with the other prepared batches.
  bool is_separate_step = false;
};

class CapacityTracker;

/// A batch for which a shard has reserved capacity. It must not outlive its engine. Destroying it
/// releases the reservation.
class PreparedBatch {
 public:
  /// Holds no batch.
  PreparedBatch() = default;

  const UpdateBatch& get_batch() const { return *batch_; }

 private:
  friend class CapacityTracker;
  using Iterator = std::pmr::list<UpdateBatch>::iterator;

  struct Releaser {
    void operator()(const UpdateBatch* batch) const;

    CapacityTracker* tracker;
    Iterator position;
  };

  std::unique_ptr<const UpdateBatch, Releaser> batch_;
};

}  // namespace gradshard::detail
