#include "core/kernels/cpu/sequential_scan_plan.h"

#include <algorithm>

#include "core/base/dtypes.h"

namespace gradshard::detail::cpu {

std::optional<SequentialScanPlan> plan_sequential_scan(const SegmentSumInput& input, DType dtype,
                                                       const std::int64_t* keys, MemoryPool& pool) {
  constexpr std::int64_t kCacheBytes = 8 << 20;
  constexpr std::int64_t kIdsPerAccumulator = 8;
  const Segments segments = input.segments;
  const std::int64_t id_count = segments.id_count;
  if (segments.order == nullptr || input.positions != nullptr ||
      id_count * input.dim * size_of(dtype) < kCacheBytes)
    return {};
  const std::uint32_t row_count = segments.get_row_count();
  std::uint32_t repeated_row_count = 0;
  for (std::size_t row = 0; row < row_count; ++row) {
    repeated_row_count += segments.starts[row + 1] - segments.starts[row] > 1 ? 1 : 0;
  }
  if (row_count == 0 || repeated_row_count > id_count / kIdsPerAccumulator) return {};

  // A row needs one accumulator, and no more than two for each full chunk.
  const Tensor target_buffer =
      pool.allocate_tensor({id_count + repeated_row_count + 2 * (id_count / kFanIn)}, DType::int64);
  auto* targets = target_buffer.mutable_data<std::int64_t>();
  std::int64_t accumulator_count = 0;
  for (std::uint32_t row = 0; row < row_count; ++row) {
    const std::uint32_t* positions = segments.order + segments.starts[row];
    std::int64_t first = positions[0];  // The first term of the row's current level.
    for (std::uint32_t term_count = segments.starts[row + 1] - segments.starts[row];
         term_count > 1;) {
      const bool is_input = first < id_count;
      for (std::uint32_t term = 0; term < term_count; ++term) {
        targets[is_input ? positions[term] : first + term] =
            2 * (accumulator_count + term / kFanIn);
      }
      first = id_count + accumulator_count;
      term_count = get_term_count(1, term_count);
      accumulator_count += term_count;
    }
    targets[first] = 2 * (keys != nullptr ? keys[row] : row) + 1;
  }

  const Tensor accumulators = pool.allocate_tensor({accumulator_count, input.dim}, dtype);
  dispatch_value_type(dtype, [&]<class T>(T zero) {
    std::fill_n(static_cast<T*>(accumulators.mutable_raw()), accumulators.numel(), -zero);
  });
  return SequentialScanPlan{target_buffer.slice(0, id_count + accumulator_count), accumulators};
}

}  // namespace gradshard::detail::cpu
