#pragma once

#include <gradshard/cluster.h>

#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "worker/training/lookup_state.h"
#include "worker/training/step_buffer.h"
#include "worker/training/training_context.h"

namespace gradshard::detail {

/// A step that the local shard has queued on its GPU.
struct GpuStep {
  StepResult result;
  PooledVector<BufferedPush> pushes;  ///< They return to the buffer if the step is cancelled.
  // The counts when the step started.
  std::int64_t cancelled_step_count = 0;
  std::int64_t discard_count = 0;
};

struct StartedStep {
  std::shared_ptr<PendingCall> call = {};
  // Without a call, the step is local.
  StepReport report = {};
  std::optional<GpuStep> on_gpu = {};  ///< Until its result is part of `report`.
  bool is_empty = false;               ///< Whether no table was pushed to.
};

/// Turns gradients into steps. A push merges duplicate rows into the step buffer, and a step sends
/// that to the shards, or applies it to the local shard.
class StepExecutor : private TrainingContext {
 public:
  StepExecutor(const TrainingContext& worker, StepBuffer& buffer, GpuStepMonitor& gpu_steps)
      : TrainingContext(worker), buffer_(buffer), gpu_steps_(gpu_steps) {}

  void push_rows(int table_index, const Tensor& ids, const Tensor& gradients);
  void push_lookup(const LookupState& lookup, std::span<const Tensor> gradients);
  /// Those of one table, or by default all.
  void discard_pushes(std::optional<int> table_index = {});

  StartedStep start_step(const StepOptions& options);
  /// As `push_lookup` and then `start_step`, but in one pass over the gradients where it can.
  StartedStep start_step(const LookupState& lookup, std::span<const Tensor> gradients,
                         const StepOptions& options);
  /// Leaves the pushes of other tables in the buffer.
  StartedStep start_partial_step(std::vector<int> table_indices, const StepOptions& options);
  StepReport finish_step(StartedStep step);

 private:
  PooledVector<RowPlan> get_plans(const LookupState& lookup);
  PooledVector<RowPlan> plan_push(std::span<const PlanInput> inputs, Device device);
  void buffer_gradients(std::span<const int> table_indices, std::span<const RowPlan> plans,
                        std::span<SumInput> gradients);

  bool can_fuse(const LookupState& lookup, std::span<const RowPlan> plans) const;
  /// `kept_push_count` is for `apply_locally`.
  StartedStep start_buffered_step(std::size_t kept_push_count, const StepOptions& options);
  /// Applies `updates` and the step buffer. If the shard rejects that, the buffer keeps its
  /// gradients. If an invalid id cancels it, the buffer keeps its first `kept_push_count` pushes.
  Expected<StartedStep> apply_locally(PooledVector<TableUpdate> updates,
                                      std::size_t kept_push_count, const StepOptions& options);
  void append_buffered_updates(PooledVector<TableUpdate>& updates);
  /// For a step without GPU tables. Waits for a GPU that has unchecked ids.
  void check_deferred_ids(std::size_t kept_push_count);
  GpuStep start_on_gpu(const PreparedBatch& batch, std::size_t kept_push_count);
  void finish_on_gpu(StartedStep& step);

  StepBuffer& buffer_;
  GpuStepMonitor& gpu_steps_;
  std::int64_t discard_count_ = 0;
  // The `discard_count_` after the last discard of all tables, and of each single one.
  std::int64_t last_full_discard_ = 0;
  std::unordered_map<int, std::int64_t> last_table_discards_;
};

}  // namespace gradshard::detail
