// Plans small batches in one launch: a block sorts each table's ids in shared memory.

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_scan.cuh>
#include <functional>

#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/cuda/plan_writer.cuh"

namespace gradshard::detail::gpu {
namespace {

constexpr int kThreadCount = 512;
constexpr int kRadixBits = 5;

/// Only the last block to finish knows whether any block found an invalid id.
__device__ void clear_plans_if_invalid(const Batch<PlanKernelArgs>& batch, PlanStatus* status) {
  const bool is_only_block = gridDim.x == 1;
  if (!is_only_block) __threadfence();
  __syncthreads();
  bool has_invalid_id = false;
  if (threadIdx.x == 0 &&
      (is_only_block ||
       make_atomic_ref(status->finished_block_count).fetch_add(1) + 1 == gridDim.x))
    has_invalid_id =
        make_atomic_ref(status->invalid_id.priority).load(::cuda::memory_order_relaxed) != 0;
  if (__syncthreads_count(has_invalid_id ? 1 : 0) == 0) return;
  for (int index = 0; index < batch.args_count; ++index) {
    const PlanKernelArgs& args = batch.args_list[index];
    for (std::uint32_t i = threadIdx.x; i < args.id_count; i += kThreadCount) args.rows[i] = kNoRow;
    for (int shard = threadIdx.x; shard <= args.placement.get_shard_count(); shard += kThreadCount)
      args.bounds[shard] = 0;
  }
}

/// A thread's consecutive ids in sorted order. CUB requires built-in arrays.
template <int kCount>
struct SortedIds {
  std::uint32_t keys[kCount];       // NOLINT(modernize-avoid-c-arrays)
  std::uint32_t positions[kCount];  // NOLINT(modernize-avoid-c-arrays)
};

template <int kCount>
__device__ SortedIds<kCount> sort_ids(const PlanKernelArgs& args, PlanStatus* status,
                                      InvalidIndex* invalid_index) {
  using Sort = cub::BlockRadixSort<std::uint32_t, kThreadCount, kCount, std::uint32_t, kRadixBits>;
  __shared__ typename Sort::TempStorage storage;
  const std::uint32_t first = threadIdx.x * kCount;
  std::array<std::int64_t, kCount> ids;
#pragma unroll
  for (int k = 0; k < kCount; ++k) ids[k] = first + k < args.id_count ? args.ids[first + k] : 0;

  // The sort is stable, so the padding stays behind the ids.
  SortedIds<kCount> sorted;
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    sorted.positions[k] = first + k;
    sorted.keys[k] = first + k < args.id_count
                         ? make_key(args, first + k, ids[k], status, invalid_index)
                         : UINT32_MAX;
  }
  const int key_bits = count_bits(static_cast<std::uint32_t>(count_keys(args) - 1) | 1);
  Sort(storage).Sort(sorted.keys, sorted.positions, 0, key_bits);
  return sorted;
}

template <int kCount>
__device__ void write_plan(const PlanKernelArgs& args, const SortedIds<kCount>& sorted) {
  using Scan = cub::BlockScan<std::uint32_t, kThreadCount, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  __shared__ std::array<std::uint32_t, kThreadCount> last_keys;
  const std::uint32_t first = threadIdx.x * kCount;
  last_keys[threadIdx.x] = sorted.keys[kCount - 1];
  __syncthreads();
  const std::uint32_t key_before = threadIdx.x > 0 ? last_keys[threadIdx.x - 1] : 0;
  const auto get_previous_key = [&](int k) { return k > 0 ? sorted.keys[k - 1] : key_before; };
  const auto starts_row = [&](int k) {
    return first + k < args.id_count && (first + k == 0 || sorted.keys[k] != get_previous_key(k));
  };
  std::uint32_t next_row = 0;
#pragma unroll
  for (int k = 0; k < kCount; ++k) next_row += starts_row(k) ? 1 : 0;
  std::uint32_t row_count = 0;
  Scan(storage).ExclusiveSum(next_row, next_row, row_count);

  const PlanWriter writer{args, row_count, false};
#pragma unroll
  for (int k = 0; k < kCount; ++k) {
    const std::uint32_t index = first + k;
    if (index >= args.id_count) break;
    if (starts_row(k)) writer.start_row(index, next_row++, sorted.keys[k], get_previous_key(k));
    writer.write_occurrence(index, sorted.positions[k], next_row - 1);
    if (index + 1 == args.id_count) writer.end_rows(sorted.keys[k]);
  }
  if (args.id_count == 0 && threadIdx.x == 0) writer.end_rows(0);
}

/// With several blocks, `status` must be zeroed.
template <int kIdsPerThread>
__global__ void __launch_bounds__(kThreadCount)
    plan_blocks(const __grid_constant__ Batch<PlanKernelArgs> batch, PlanStatus* status,
                InvalidIndex* invalid_index) {
  const PlanKernelArgs& args = batch.args_list[blockIdx.x];
  if (gridDim.x == 1 && threadIdx.x == 0) *status = {};
  __syncthreads();
  write_plan(args, sort_ids<kIdsPerThread>(args, status, invalid_index));
  if (args.splits != nullptr) {
    __syncthreads();
    for (std::uint32_t i = threadIdx.x; i < args.id_count; i += kThreadCount)
      args.bags[i] = find_bag(args, args.order[i]);
  }
  clear_plans_if_invalid(batch, status);
}

}  // namespace

bool try_plan_in_blocks(std::span<const PlanKernelArgs> args_list, const PlanContext& context) {
  constexpr int kMaxIdsPerThread = 8;
  const auto is_small = [](const PlanKernelArgs& args) {
    return args.id_count <= kThreadCount * kMaxIdsPerThread && count_keys(args) <= UINT32_MAX;
  };
  if (args_list.empty() || args_list.size() > Batch<PlanKernelArgs>::kCapacity ||
      !std::ranges::all_of(args_list, is_small))
    return false;
  if (args_list.size() > 1) clear_plan_status(context);
  const bool is_tiny =
      std::ranges::max(args_list, {}, &PlanKernelArgs::id_count).id_count <= kThreadCount * 2;
  launch_batches(
      make_kernel(is_tiny ? plan_blocks<2> : plan_blocks<kMaxIdsPerThread>, kThreadCount),
      args_list, std::identity{}, [](const PlanKernelArgs&, int /*phase*/) { return kThreadCount; },
      context.stream, context.status, context.invalid_index);
  return true;
}

}  // namespace gradshard::detail::gpu
