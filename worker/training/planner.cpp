#include "worker/training/planner.h"

#include <algorithm>

#include "server/storage/shard_table.h"
#include "worker/training/input_checks.h"

namespace gradshard::detail {

PlanInput Planner::make_input(int table_index, const Tensor& ids) const {
  return make_plan_input(catalog_.get_options(table_index), table_index, ids, placement_);
}

PooledVector<RowPlan> Planner::plan_and_count(Context& context, std::span<const PlanInput> inputs,
                                              Device device) const {
  auto plans = make_plans(context, inputs, device, RowCountMode::on_host);
  if (std::ranges::any_of(plans, &RowPlan::has_invalid_id))
    throw_if_invalid_id(context, get_sort_device(inputs, device));
  return plans;
}

PooledVector<RowPlan> Planner::plan_and_count(std::span<const PlanInput> inputs,
                                              Device device) const {
  const auto is_gpu_table = [&](const PlanInput& input) {
    return catalog_.get_options(input.table_index).device.is_cuda();
  };
  if (device.is_cuda() || std::ranges::any_of(inputs, is_gpu_table)) throw_deferred_gpu_error();
  return plan_and_count(context_, inputs, device);
}

void Planner::throw_if_invalid_id(Context& context, Device device) const {
  if (const auto id = context.consume_invalid_index(device)) throw_invalid_id(catalog_, *id);
}

void Planner::throw_deferred_gpu_error() const {
  if (!has_deferred_gpu_check_) return;
  std::optional<InvalidIndex> id;
  gpu_steps_.read_totals([&] { id = context_.consume_invalid_index(Device::cuda()); });
  if (id) throw_invalid_id(catalog_, *id);
  gpu_steps_.throw_unobserved_cancellation();
}

void Planner::add_expected_push(int table_index) {
  constexpr int kMaxExpectedPushCount = 64;  // Bounds the needless plans once training has stopped.
  if (table_index >= std::ssize(expected_push_counts_))
    expected_push_counts_.resize(table_index + 1);
  int& count = expected_push_counts_[table_index];
  count = std::min(count + 1, kMaxExpectedPushCount);
}

bool Planner::consume_expected_push(int table_index) {
  if (table_index >= std::ssize(expected_push_counts_)) return false;
  int& count = expected_push_counts_[table_index];
  return std::exchange(count, std::max(count - 1, 0)) > 0;
}

}  // namespace gradshard::detail
