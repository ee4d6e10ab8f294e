// Key generation before the sort, and plan output after it, shared by both planning kernels.
#pragma once

#include "core/kernels/kernel_args.h"

namespace gradshard::detail::gpu {

/// An invalid id empties the plan, so only kNoRow needs an extra key, which can cost a sort pass.
GRADSHARD_HOST_DEVICE inline std::uint64_t count_keys(const PlanKernelArgs& args) {
  return args.get_key_limit() + (args.skips_no_row || args.row_count == 0 ? 1 : 0);
}

/// The sort key of `id`, which is at `position`. An out-of-range id gets the table's last key.
__device__ inline std::uint64_t make_key(const PlanKernelArgs& args, std::uint32_t position,
                                         std::int64_t id, PlanStatus* status,
                                         InvalidIndex* invalid_index) {
  if (is_index_in_range(id, args.row_count)) return args.get_sort_key(id);
  if (!args.skips_no_row || id != kNoRow) {
    status->invalid_id.report_index(args.table_index, position, id);
    invalid_index->report_index(args.table_index, position, id);
  }
  return count_keys(args) - 1;
}

__device__ inline std::uint32_t find_bag(const PlanKernelArgs& args, std::uint32_t position) {
  return make_bag_segments(args.splits, args.bag_count).find_row(position);
}

/// Writes one table's plan from its sorted keys.
struct PlanWriter {
  const PlanKernelArgs& args;
  std::uint32_t row_count;  ///< The number of distinct keys.
  bool has_invalid_id;

  /// For the id from input `position` that is `index` in sorted order, and belongs to `row`.
  __device__ void write_occurrence(std::uint32_t index, std::uint32_t position,
                                   std::uint32_t row) const {
    args.order[index] = position;
    if (args.inverse != nullptr) args.inverse[position] = static_cast<std::int32_t>(row);
    if (index >= row_count) args.rows[index] = kNoRow;
  }

  /// For a `key` that differs from `previous_key`, which is ignored at index 0.
  __device__ void start_row(std::uint32_t index, std::uint32_t row, std::uint64_t key,
                            std::uint64_t previous_key) const {
    const int shard = get_shard(key);
    args.starts[row] = index;
    if (index < args.id_count) {
      const auto id = static_cast<std::int64_t>(key - shard * args.row_count);
      args.rows[row] = !has_invalid_id && shard < args.placement.get_shard_count() ? id : kNoRow;
    }
    for (int next = index == 0 ? 0 : get_shard(previous_key) + 1; next <= shard; ++next)
      args.bounds[next] = has_invalid_id ? 0 : row;
  }

  /// Ends the last row and the last shards. `last_key` is ignored if there are no ids.
  __device__ void end_rows(std::uint64_t last_key) const {
    start_row(args.id_count, row_count, args.get_key_limit(), last_key);
  }

  /// The key of out-of-range ids lies past the last shard.
  __device__ int get_shard(std::uint64_t key) const {
    if (key == args.get_key_limit()) return args.placement.get_shard_count();
    return args.placement.get_shard_count() == 1 ? 0 : static_cast<int>(key / args.row_count);
  }
};

}  // namespace gradshard::detail::gpu
