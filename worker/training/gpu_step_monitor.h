#pragma once

#include <cstdint>
#include <memory>

#include "worker/client/request_queue.h"

namespace gradshard::detail {

/// Follows the steps that a local cluster queues on its GPU. The GPU skips rows and cancels steps
/// without the host, which finds out whenever it waits, even if the steps' tickets were dropped.
class GpuStepMonitor {
 public:
  GpuStepMonitor(Context& context, const Catalog& catalog, RequestQueue& queue)
      : context_(context), catalog_(catalog), queue_(queue) {}

  /// Records the totals of some earlier steps without waiting, so that a loop that drops its
  /// tickets learns of cancellations. Most calls do nothing.
  void poll_totals();
  /// Precedes each step.
  void begin_step();
  /// Records the `status` of a step that the host has waited for.
  void end_step(const StepStatus& status);
  /// Records all steps so far. It always calls `wait_for_gpu`, and adds no wait of its own.
  void read_totals(FunctionRef<void()> wait_for_gpu);

  /// The recorded cancellations, which have been subtracted from the worker's step count.
  std::int64_t get_cancelled_step_count() const { return known_totals_.cancelled_step_count; }
  /// Throws the error of the last cancellation in `totals`.
  [[noreturn]] void throw_cancellation(const StepTotals& totals);
  /// Throws if a cancellation has been recorded, and no call has thrown its error.
  void throw_unobserved_cancellation();

 private:
  void record_totals(const StepTotals& totals);

  Context& context_;
  const Catalog& catalog_;
  RequestQueue& queue_;
  Tensor device_totals_;
  Tensor polled_totals_;  // Pinned. Valid once `poll_event_` is complete.
  std::shared_ptr<void> poll_event_;
  int unpolled_step_count_ = 0;
  StepTotals known_totals_;
  std::int64_t observed_cancellation_count_ = 0;
  std::int64_t open_step_count_ = 0;  // A step that is captured in a graph stays open.
};

}  // namespace gradshard::detail
