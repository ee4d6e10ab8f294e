#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/launch.cuh"

namespace gradshard::detail::gpu {
namespace {

struct TableArguments {
  UncheckedPush push;
  bool is_known_pushed = false;
};

struct SumArguments {
  static constexpr int kCapacity = 64;

  std::uint32_t* arrival_counts = nullptr;
  std::int64_t counter_count = 0;
  InvalidIndex* invalid_index = nullptr;
  const PlanStatus* plan_status = nullptr;  ///< All unchecked pushes of a call share one.
  StepStatus* step_status = nullptr;        ///< Null before a merge.
  StepTotals* totals = nullptr;
  bool is_captured = false;
  bool is_first_launch = true;
  int table_count = 0;
  std::array<TableArguments, kCapacity> tables = {};
};

/// Writes the StepStatus, if there is one, and returns whether the step is cancelled.
__device__ bool check_invalid_id(const SumArguments& arguments) {
  StepStatus* status = arguments.step_status;
  if (!arguments.is_first_launch) return status != nullptr && status->is_cancelled;
  // The plan also reported its invalid id, but that error may have been thrown before this push.
  InvalidIndex& invalid_id = *arguments.invalid_index;
  if (arguments.plan_status != nullptr && arguments.plan_status->invalid_id.exists() &&
      !invalid_id.exists())
    invalid_id = arguments.plan_status->invalid_id;
  if (status == nullptr) return false;

  StepTotals* totals = arguments.totals;
  const bool is_cancelled = totals != nullptr && invalid_id.exists();
  if (is_cancelled) {
    ++(arguments.is_captured ? totals->cancelled_replay_count : totals->cancelled_step_count);
    totals->invalid_id = invalid_id;
    invalid_id = {};
  }
  *status = {.is_cancelled = is_cancelled, .totals = totals != nullptr ? *totals : StepTotals{}};
  return is_cancelled;
}

/// All blocks zero the counters. The first also has a thread for each table.
__global__ void initialize_sums(const __grid_constant__ SumArguments arguments) {
  for (std::int64_t i = get_grid_thread_index(); i < arguments.counter_count;
       i += get_grid_thread_count())
    arguments.arrival_counts[i] = 0;
  if (blockIdx.x > 0) return;
  const bool found_invalid_id = threadIdx.x == 0 && check_invalid_id(arguments);
  const bool is_cancelled = __syncthreads_count(found_invalid_id ? 1 : 0) > 0;
  if (threadIdx.x >= arguments.table_count) return;
  const auto& [push, is_known_pushed] = arguments.tables[threadIdx.x];
  if (is_cancelled) return push.step_state->cancel_step();
  if (push.plan_status != nullptr && !push.plan_status->invalid_id.exists())
    make_atomic_ref(push.step_state->was_pushed).store(1, ::cuda::memory_order_relaxed);
  if (arguments.step_status != nullptr) push.step_state->begin_step(is_known_pushed);
}

template <class Args, class GetTableArguments>
Tensor launch_initialization(std::span<const Args> args_list,
                             const GetTableArguments& get_table_arguments, SumArguments arguments,
                             MemoryPool& pool, Stream stream) {
  for (const Args& args : args_list) {
    arguments.counter_count += args.input.get_partial_row_count();
    if (const PlanStatus* status = get_table_arguments(args).push.plan_status)
      arguments.plan_status = status;
  }
  Tensor counts = pool.allocate_tensor({arguments.counter_count}, DType::int32);
  arguments.arrival_counts = static_cast<std::uint32_t*>(counts.mutable_raw());
  const auto flush_tables = [&] {
    constexpr int kCountersPerThread = 8;
    const auto kernel = make_kernel(initialize_sums);
    kernel.launch(kernel.count_blocks(arguments.counter_count / kCountersPerThread + 1), stream,
                  arguments);
    arguments.counter_count = arguments.table_count = 0;
    arguments.is_first_launch = false;
  };
  for (const Args& args : args_list) {
    const TableArguments table = get_table_arguments(args);
    if (table.push.step_state != nullptr) arguments.tables[arguments.table_count++] = table;
    if (arguments.table_count == SumArguments::kCapacity) flush_tables();
  }
  if (arguments.table_count > 0 || arguments.counter_count > 0) flush_tables();
  return counts;
}

}  // namespace

Tensor begin_sums(std::span<const MergeKernelArgs> args_list, InvalidIndex* invalid_index,
                  MemoryPool& pool, Stream stream) {
  const auto get_table_arguments = [](const MergeKernelArgs& args) {
    return TableArguments{args.push};
  };
  return launch_initialization(args_list, get_table_arguments, {.invalid_index = invalid_index},
                               pool, stream);
}

Tensor begin_sums(std::span<const UpdateKernelArgs> args_list, StepStatus* status, bool is_captured,
                  InvalidIndex* invalid_index, MemoryPool& pool, Stream stream) {
  const auto get_table_arguments = [](const UpdateKernelArgs& args) {
    return TableArguments{{args.plan_status, args.table.step_state}, args.is_known_pushed};
  };
  return launch_initialization(args_list, get_table_arguments,
                               {.invalid_index = invalid_index,
                                .step_status = status,
                                .totals = args_list.empty() ? nullptr : args_list.front().totals,
                                .is_captured = is_captured},
                               pool, stream);
}

}  // namespace gradshard::detail::gpu
