#pragma once

#include <cstdint>
#include <optional>

#include "core/embedding/sum_tree.h"
#include "core/tensor/memory_pool.h"

namespace gradshard::detail::cpu {

/// An inverted plan, for reading the input sequentially. On one core that is more than twice as
/// fast as random access row by row.
///
/// The terms are the input's rows followed by the accumulators. Each is either added to a later
/// accumulator or is a row's final sum, so one pass over them evaluates every row's tree.
struct SequentialScanPlan {
  /// For each term: `2 * accumulator_index`, or `2 * key + 1` for a row's final sum.
  Tensor targets;
  /// Initially -0.0, the additive identity of IEEE 754.
  Tensor accumulators;
};

/// Returns nullopt if the input is small or pooled, or if the sums of its repeated rows would not
/// fit the cache. A row's key is `keys[row]`, or its index if `keys` is null.
std::optional<SequentialScanPlan> plan_sequential_scan(const SegmentSumInput& input, DType dtype,
                                                       const std::int64_t* keys, MemoryPool& pool);

}  // namespace gradshard::detail::cpu
