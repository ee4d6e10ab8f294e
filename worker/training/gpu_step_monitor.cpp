#include "worker/training/gpu_step_monitor.h"

#include <algorithm>

#include "core/kernels/cuda/runtime.h"
#include "worker/training/input_checks.h"

namespace gradshard::detail {
namespace {

std::int64_t count_cancellations(const StepTotals& totals) {
  return totals.cancelled_step_count + totals.cancelled_replay_count;
}

}  // namespace

void GpuStepMonitor::poll_totals() {
  constexpr int kPollIntervalStepCount = 32;
  if (unpolled_step_count_ < kPollIntervalStepCount) return;
  unpolled_step_count_ = 0;
  Backend& backend = context_.get_backend(Device::cuda());
  const Device device = backend.get_device();
  if (gpu::is_stream_capturing(device, context_.get_stream())) return;
  if (poll_event_) {
    if (!gpu::is_event_complete(device, poll_event_)) return;
    record_totals(*static_cast<const StepTotals*>(polled_totals_.raw()));
  }
  backend.copy_bytes(device_totals_.raw(), polled_totals_.mutable_raw(), polled_totals_.bytes());
  poll_event_ = gpu::record_event(device, context_.get_stream());
}

void GpuStepMonitor::begin_step() {
  ++open_step_count_;
  ++unpolled_step_count_;
  if (device_totals_.numel() > 0) return;
  polled_totals_ = context_.get_backend(Device::cuda())
                       .get_pinned_pool()
                       .allocate_tensor({sizeof(StepTotals)}, DType::byte);
  device_totals_ =
      context_.allocate_zeroed_tensor({sizeof(StepTotals)}, DType::byte, Device::cuda());
  context_.get_backend(Device::cuda())
      .set_step_totals(static_cast<StepTotals*>(device_totals_.mutable_raw()));
}

void GpuStepMonitor::end_step(const StepStatus& status) {
  --open_step_count_;
  unpolled_step_count_ = 0;
  StepTotals totals = status.totals;
  totals.skipped_row_count += status.skipped_row_count;
  record_totals(totals);
}

void GpuStepMonitor::read_totals(FunctionRef<void()> wait_for_gpu) {
  if (open_step_count_ == 0) return wait_for_gpu();
  Backend& gpu = context_.get_backend(Device::cuda());
  const Tensor copy = gpu.get_pinned_pool().allocate_tensor({sizeof(StepTotals)}, DType::byte);
  gpu.copy_bytes(device_totals_.raw(), copy.mutable_raw(), copy.bytes());
  wait_for_gpu();
  record_totals(*static_cast<const StepTotals*>(copy.raw()));
}

// Tickets may be waited for in any order, so `totals` may be older than the known ones.
void GpuStepMonitor::record_totals(const StepTotals& totals) {
  const auto advance_total = [&](std::int64_t StepTotals::* total) {
    const std::int64_t increase = std::max<std::int64_t>(totals.*total - known_totals_.*total, 0);
    known_totals_.*total += increase;
    return increase;
  };
  if (count_cancellations(totals) > count_cancellations(known_totals_))
    known_totals_.invalid_id = totals.invalid_id;
  advance_total(&StepTotals::cancelled_replay_count);
  Client& client = queue_.get_client();
  client.set_step_count(client.get_step_count() - advance_total(&StepTotals::cancelled_step_count));
  queue_.get_skipped_row_reporter().add_rows(advance_total(&StepTotals::skipped_row_count),
                                             client.get_step_count());
}

void GpuStepMonitor::throw_cancellation(const StepTotals& totals) {
  const std::int64_t new_count = count_cancellations(totals) - observed_cancellation_count_;
  observed_cancellation_count_ += std::max<std::int64_t>(new_count, 0);
  std::string consequence = "; its step was cancelled";
  if (new_count > 1)
    consequence += fmt::format(", as were {} earlier step(s) with invalid ids", new_count - 1);
  throw_invalid_id(catalog_, totals.invalid_id, consequence);
}

void GpuStepMonitor::throw_unobserved_cancellation() {
  if (count_cancellations(known_totals_) > observed_cancellation_count_)
    throw_cancellation(known_totals_);
}

}  // namespace gradshard::detail
