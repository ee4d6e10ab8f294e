#pragma once

#include <gradshard/table_options.h>

#include <optional>

#include "core/tensor/context.h"

namespace gradshard::detail {

/// The part of a table's optimizer that all rows share. It is in the memory of the table's device,
/// so that the replays of a CUDA graph advance it.
class OptimizerState {
 public:
  /// `seed` is for stochastic rounding.
  OptimizerState(Context& context, const TableOptions& options, std::uint64_t seed);

  OptimizerStepState* get_kernel_state() const {
    return static_cast<OptimizerStepState*>(memory_.mutable_raw());
  }

  /// Waits for a GPU.
  std::int64_t read_step_count(Context& context) const;
  void set_step_count(Context& context, std::int64_t step_count) const;
  double get_learning_rate() const { return learning_rate_; }
  void set_learning_rate(Context& context, double learning_rate);
  /// Without `beta1`, it restores that of the options.
  void set_beta1(Context& context, std::optional<double> beta1);
  /// Undoes an UncheckedPush.
  void clear_push_flag(Context& context) const;

 private:
  Tensor get_step_count_memory() const;

  Tensor memory_;
  double learning_rate_;
  double default_beta1_ = 0;
  double beta1_ = 0;
};

}  // namespace gradshard::detail
