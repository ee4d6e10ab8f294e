// Plans all tables with one sort, in which each table has its own range of keys and positions.

#include <gradshard/error.h>
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/cuda/plan_writer.cuh"

namespace gradshard::detail::gpu {
namespace {

struct OffsetPlanArgs {
  PlanKernelArgs args;
  std::uint64_t first_key = 0;
  std::uint32_t first_position = 0;
};

/// Assigns consecutive key and position ranges to consecutive tables.
struct OffsetAssigner {
  std::uint64_t key_count = 0;
  std::uint32_t position_count = 0;

  OffsetPlanArgs operator()(const PlanKernelArgs& args) {
    const OffsetPlanArgs offset_args{args, key_count, position_count};
    if (__builtin_add_overflow(key_count, count_keys(args), &key_count)) {
      throw InvalidArgument(
          "cannot plan these tables in one call: the sum of rows * shards exceeds 2^64 - 1");
    }
    position_count += args.id_count;
    return offset_args;
  }
};

/// Bags are searched for in input order, where a warp's searches share their cache lines.
template <class Key>
__global__ void make_keys(const __grid_constant__ Batch<OffsetPlanArgs> batch, Key* keys,
                          std::uint32_t* positions, std::uint32_t* bags, PlanStatus* status,
                          InvalidIndex* invalid_index) {
  const SubGrid grid = batch.locate_block();
  const auto& [args, first_key, first] = batch.args_list[grid.args_index];
  for (std::uint32_t i = grid.thread_index; i < args.id_count; i += grid.thread_count) {
    const std::int64_t id = args.ids[i];
    if (args.splits != nullptr) bags[first + i] = find_bag(args, i);
    keys[first + i] = static_cast<Key>(first_key + make_key(args, i, id, status, invalid_index));
    positions[first + i] = i;
  }
}

template <class Key>
struct StartsRow {
  const Key* keys;

  __host__ __device__ std::uint32_t operator()(int i) const {
    return i == 0 || keys[i] != keys[i - 1] ? 1 : 0;
  }
};

/// `ranks[i]` counts the distinct keys up to and including sorted index `i`.
template <class Key>
__global__ void write_plans(const __grid_constant__ Batch<OffsetPlanArgs> batch, const Key* keys,
                            const std::uint32_t* positions, const std::uint32_t* ranks,
                            const std::uint32_t* bags, const PlanStatus* status) {
  const SubGrid grid = batch.locate_block();
  const auto& [args, first_key, first] = batch.args_list[grid.args_index];
  keys += first;
  ranks += first;
  const std::uint32_t first_rank = args.id_count == 0 ? 0 : ranks[0];
  const PlanWriter writer{args, args.id_count == 0 ? 0 : ranks[args.id_count - 1] - first_rank + 1,
                          status->invalid_id.exists()};
  if (grid.thread_index == 0)
    writer.end_rows(args.id_count == 0 ? 0 : keys[args.id_count - 1] - first_key);
  for (std::uint32_t i = grid.thread_index; i < args.id_count; i += grid.thread_count) {
    const std::uint32_t row = ranks[i] - first_rank;
    const std::uint32_t position = positions[first + i];
    const Key key = keys[i];
    const Key previous_key = keys[i == 0 ? 0 : i - 1];
    if (args.splits != nullptr) args.bags[i] = bags[first + position];
    writer.write_occurrence(i, position, row);
    if (i == 0 || key != previous_key)
      writer.start_row(i, row, key - first_key, previous_key - first_key);
  }
}

void record_ids_read(const PlanContext& context) {
  if (context.ids_read != nullptr)
    check_status(cudaEventRecord(context.ids_read, context.stream), "ordering two streams");
}

template <class Key>
void plan_with_key_type(std::span<const PlanKernelArgs> args_list, int id_count, int key_bits,
                        const PlanContext& context) {
  MemoryPool& pool = context.pool;
  Stream stream = context.stream;
  const Tensor key_memory =
      pool.allocate_tensor({2, id_count}, sizeof(Key) == 4 ? DType::int32 : DType::int64);
  const bool has_bags = std::ranges::any_of(args_list, &PlanKernelArgs::splits);
  const Tensor word_memory = pool.allocate_tensor({has_bags ? 3 : 2, id_count}, DType::int32);
  auto* key_data = static_cast<Key*>(key_memory.mutable_raw());
  auto* words = static_cast<std::uint32_t*>(word_memory.mutable_raw());
  cub::DoubleBuffer<Key> keys(key_data, key_data + id_count);
  cub::DoubleBuffer<std::uint32_t> positions(words, words + id_count);
  std::uint32_t* bags = words + 2 * std::int64_t{id_count};
  const auto count_threads = [](const OffsetPlanArgs& offset_args, int /*phase*/) {
    constexpr int kIdsPerThread = 2;
    return offset_args.args.id_count / kIdsPerThread + 1;
  };

  clear_plan_status(context);
  launch_batches(make_kernel(make_keys<Key>), args_list, OffsetAssigner{}, count_threads, stream,
                 keys.Current(), positions.Current(), bags, context.status, context.invalid_index);
  record_ids_read(context);
  if (id_count > 0) {
    run_cub(pool, "sorting ids", [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, positions, id_count, 0, key_bits,
                                             stream);
    });
    const auto starts_row = thrust::make_transform_iterator(thrust::counting_iterator<int>(0),
                                                            StartsRow<Key>{keys.Current()});
    run_cub(pool, "numbering rows", [&](void* scratch, std::size_t& bytes) {
      return cub::DeviceScan::InclusiveSum(scratch, bytes, starts_row, positions.Alternate(),
                                           id_count, stream);
    });
  }
  launch_batches(make_kernel(write_plans<Key>), args_list, OffsetAssigner{}, count_threads, stream,
                 keys.Current(), positions.Current(), positions.Alternate(), bags, context.status);
}

}  // namespace

void clear_plan_status(const PlanContext& context) {
  check_status(cudaMemsetAsync(context.status, 0, sizeof(PlanStatus), context.stream),
               "starting a plan");
}

void launch_plan(std::span<const PlanKernelArgs> args_list, const PlanContext& context) {
  if (try_plan_in_blocks(args_list, context)) return record_ids_read(context);
  OffsetAssigner total;
  for (const PlanKernelArgs& args : args_list) total(args);
  const auto id_count = static_cast<int>(total.position_count);
  const int key_bits = std::max(1, static_cast<int>(std::bit_width(total.key_count - 1)));
  if (key_bits <= 32) {
    plan_with_key_type<std::uint32_t>(args_list, id_count, key_bits, context);
  } else {
    plan_with_key_type<std::uint64_t>(args_list, id_count, key_bits, context);
  }
}

}  // namespace gradshard::detail::gpu
