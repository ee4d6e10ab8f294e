#pragma once

#include <span>
#include <vector>

#include "core/embedding/row_plan.h"
#include "worker/client/catalog.h"
#include "worker/training/gpu_step_monitor.h"

namespace gradshard::detail {

/// Plans a worker's ids, which sorts them into each shard's distinct rows, and reports the invalid
/// ids that kernels find.
class Planner {
 public:
  Planner(Context& context, const Catalog& catalog, GpuStepMonitor& gpu_steps, int shard_count)
      : context_(context), catalog_(catalog), gpu_steps_(gpu_steps), placement_(shard_count) {}

  PlanInput make_input(int table_index, const Tensor& ids) const;
  /// Waits for the plans' row counts, and throws if an id is invalid. It reads nothing that a step
  /// changes, so another thread may call it with its own `context`.
  PooledVector<RowPlan> plan_and_count(Context& context, std::span<const PlanInput> inputs,
                                       Device device) const;
  /// Likewise in the worker's context. It first throws a deferred error, if a GPU is involved.
  PooledVector<RowPlan> plan_and_count(std::span<const PlanInput> inputs, Device device) const;

  /// Throws if kernels on `device` have found an invalid id. Waits for a GPU.
  void throw_if_invalid_id(Context& context, Device device) const;
  /// Records that a GPU has ids that the host has not checked.
  void defer_gpu_check() { has_deferred_gpu_check_ = true; }
  /// Throws the error of an invalid id that a GPU has found since the last wait for it, or of a
  /// step that one has cancelled.
  void throw_deferred_gpu_error() const;

  /// These predict whether a lookup's gradients will be pushed, which makes planning it early
  /// worthwhile: each push of a lookup predicts one more. Only speed depends on them.
  void add_expected_push(int table_index);
  bool consume_expected_push(int table_index);

 private:
  Context& context_;
  const Catalog& catalog_;
  GpuStepMonitor& gpu_steps_;
  Placement placement_;
  bool has_deferred_gpu_check_ = false;  // Never reset, as a captured graph may run at any time.
  std::vector<int> expected_push_counts_;
};

}  // namespace gradshard::detail
