#pragma once

#include <algorithm>
#include <cstdint>

#include "core/embedding/segments.h"
#include "core/kernels/cuda/launch.cuh"
#include "core/kernels/indices.h"

namespace gradshard::detail::gpu {

inline constexpr unsigned kFullWarp = 0xffffffffU;
inline constexpr int kMaxWarpRowDim = 128;
inline constexpr int kMaxRowGroupSize = 256;
inline constexpr int kMaxBlockRowDim = 4 * kMaxRowGroupSize;

__device__ inline bool is_true_in_any_lane(bool condition) {
  return __any_sync(kFullWarp, condition ? 1 : 0) != 0;
}

/// The threads that share a row, four columns each. Their count is a power of two: part of a warp
/// or, with `kIsBlock`, a whole block. A group loops over the columns of a wider row.
///
/// The whole warp, or block, must call the methods that communicate. A mask for each group would
/// serialise the groups of a warp.
template <bool kIsBlock>
class RowThreadGroup {
 public:
  GRADSHARD_HOST_DEVICE static int get_size_bits(std::int64_t dim) {
    const auto last_quad = static_cast<std::uint32_t>(std::min<std::int64_t>(dim - 1, 1 << 20)) / 4;
    return kIsBlock ? std::clamp(count_bits(last_quad), 6, 8) : std::min(count_bits(last_quad), 5);
  }
  static std::int64_t count_threads(std::int64_t row_count, std::int64_t dim) {
    return row_count << get_size_bits(dim);
  }

  __device__ RowThreadGroup(std::int64_t dim, const SubGrid& grid)
      : size_bits_(get_size_bits(dim)), grid_(grid) {}

  __device__ std::uint32_t get_first_row() const { return grid_.thread_index >> size_bits_; }
  __device__ std::uint32_t get_row_stride() const { return grid_.thread_count >> size_bits_; }
  __device__ int get_first_column() const { return 4 * get_lane(); }
  __device__ int get_column_stride() const { return 4 << size_bits_; }
  __device__ int size() const { return 1 << size_bits_; }
  __device__ int get_lane() const { return static_cast<int>(threadIdx.x) & (size() - 1); }
  __device__ bool is_leader() const { return get_lane() == 0; }

  __device__ void synchronize() const { kIsBlock ? __syncthreads() : __syncwarp(); }

  __device__ int count_lanes(bool condition) const {
    if constexpr (kIsBlock) return __syncthreads_count(condition ? 1 : 0);
    const unsigned mask = (kFullWarp >> (32 - size())) << (threadIdx.x % 32 - get_lane());
    return __popc(__ballot_sync(kFullWarp, condition ? 1 : 0) & mask);
  }

  template <class T>
  __device__ T broadcast(T value, int source_lane) const
    requires(!kIsBlock)
  {
    return __shfl_sync(kFullWarp, value, source_lane, size());
  }

  __device__ int sum_lanes(int value) const
    requires(!kIsBlock)
  {
    for (int distance = 1; distance < size(); distance *= 2)
      value += __shfl_xor_sync(kFullWarp, value, distance);
    return value;
  }

  /// `Segments::find_row`, with one probe for each lane.
  __device__ std::uint32_t find_row(const Segments& segments, std::int64_t position) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = segments.get_row_count(); is_true_in_any_lane(low < high);) {
      const std::uint32_t step = ((high - low) >> max(size_bits_, 1)) + 1;
      const std::uint32_t probe = low + (get_lane() + 1) * step - 1;
      const int passed_count = count_lanes(probe < high && segments.starts[probe + 1] <= position);
      low += passed_count * step;
      if (passed_count < size()) high = min(high, low + step - 1);
    }
    return low;
  }

  /// An active group increments `counter`. Returns whether it is the last of `group_count`, which
  /// then sees all stores that the others made before they arrived.
  __device__ bool arrive_at(std::uint32_t* counter, std::uint32_t group_count,
                            bool is_active) const {
    synchronize();
    ::cuda::atomic_thread_fence(::cuda::memory_order_release, ::cuda::thread_scope_device);
    const bool is_last =
        is_active && is_leader() &&
        make_atomic_ref(*counter).fetch_add(1, ::cuda::memory_order_relaxed) + 1 == group_count;
    if (is_last)
      ::cuda::atomic_thread_fence(::cuda::memory_order_acquire, ::cuda::thread_scope_device);
    synchronize();
    return count_lanes(is_last) > 0;
  }

 private:
  int size_bits_;
  SubGrid grid_;
};

using WarpRowGroup = RowThreadGroup<false>;
using BlockRowGroup = RowThreadGroup<true>;

}  // namespace gradshard::detail::gpu
