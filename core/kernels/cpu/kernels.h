#pragma once

#include <gradshard/dtype.h>

#include <cstdint>

#include "core/kernels/cpu/instruction_set.h"
#include "core/kernels/cpu/thread_pool.h"
#include "core/kernels/element_ops.h"
#include "core/kernels/kernel_args.h"
#include "core/tensor/memory_pool.h"

// The CPU kernels. Each call processes one table, and calls may run concurrently.

namespace gradshard::detail::cpu {

struct CpuKernelContext {
  const ThreadPool& thread_pool;
  InstructionSet isa;
  MemoryPool& memory_pool;  ///< Kernels may use it only if the thread count is 1.
};

std::int64_t get_plan_scratch_bytes(const CpuKernelContext& context, const PlanKernelArgs& args);
void build_plan(const CpuKernelContext& context, const PlanKernelArgs& args, void* scratch,
                InvalidIndex& invalid_index);

void gather_rows(const CpuKernelContext& context, const GatherKernelArgs& args,
                 InvalidIndex& invalid_index);
void pool_bags(const CpuKernelContext& context, const GatherKernelArgs& args,
               InvalidIndex& invalid_index);

/// Fills `input.partials`, for `merge_rows` and `update_rows`.
void sum_hot_rows(const CpuKernelContext& context, const SegmentSumInput& input, DType dtype);
void merge_rows(const CpuKernelContext& context, const MergeKernelArgs& args, DType dtype);
void update_rows(const CpuKernelContext& context, const UpdateKernelArgs& args);
void update_half_precision_rows(const CpuKernelContext& context, const UpdateKernelArgs& args);

void multiply_matrices(const CpuKernelContext& context, const ProductKernelArgs& args);

void for_each_element(const CpuKernelContext& context, const ElementOp& op, std::int64_t row_count,
                      std::int64_t column_count);

}  // namespace gradshard::detail::cpu
