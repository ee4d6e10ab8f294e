#pragma once

#include <cuda_runtime_api.h>
#include <gradshard/device.h>
#include <gradshard/dtype.h>

#include <cstdint>
#include <span>

#include "core/kernels/element_ops.h"
#include "core/kernels/kernel_args.h"
#include "core/tensor/memory_pool.h"

// Each function queues its kernels on the current GPU and returns without waiting.

namespace gradshard::detail::gpu {

struct PlanContext {
  PlanStatus* status;
  InvalidIndex* invalid_index;
  MemoryPool& pool;
  Stream stream;
  /// If not null, it is recorded once the ids and splits have been read and `status` is final.
  cudaEvent_t ids_read;
};

void clear_plan_status(const PlanContext& context);
void launch_plan(std::span<const PlanKernelArgs> args_list, const PlanContext& context);
/// For `launch_plan`: one launch, with a block per table. Returns false if an input is too large.
bool try_plan_in_blocks(std::span<const PlanKernelArgs> args_list, const PlanContext& context);

void launch_prefix_sums(std::int64_t* values, std::int64_t count, MemoryPool& pool, Stream stream);
void launch_select_flagged(const std::int64_t* flags, std::int64_t count, std::int64_t* positions,
                           std::int64_t* selected_count, MemoryPool& pool, Stream stream);

void launch_gather(std::span<const GatherKernelArgs> args_list, InvalidIndex* invalid_index,
                   Stream stream);
void launch_pool(std::span<const GatherKernelArgs> args_list, InvalidIndex* invalid_index,
                 MemoryPool& pool, Stream stream);

/// Precedes `launch_merge` or `launch_update`, and reads only the plans' status. Accepts or rejects
/// each UncheckedPush, begins or cancels the tables' steps, and returns the zeroed arrival
/// counters.
Tensor begin_sums(std::span<const MergeKernelArgs> args_list, InvalidIndex* invalid_index,
                  MemoryPool& pool, Stream stream);
Tensor begin_sums(std::span<const UpdateKernelArgs> args_list, StepStatus* status, bool is_captured,
                  InvalidIndex* invalid_index, MemoryPool& pool, Stream stream);

void launch_merge(std::span<const MergeKernelArgs> args_list, DType dtype,
                  const Tensor& arrival_counts, Stream stream);
void launch_update(std::span<const UpdateKernelArgs> args_list, const Tensor& arrival_counts,
                   Stream stream);

void launch_for_each(const ElementOp& op, std::int64_t row_count, std::int64_t column_count,
                     Stream stream);

}  // namespace gradshard::detail::gpu
