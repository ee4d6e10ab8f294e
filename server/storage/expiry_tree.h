#pragma once

#include <cstdint>
#include <vector>

#include "core/base/function_ref.h"

namespace gradshard::detail {

/// Steps are the low bits of step counts that differ by less than 2^31.
constexpr std::uint32_t get_earlier_step(std::uint32_t lhs, std::uint32_t rhs) {
  return static_cast<std::int32_t>(lhs - rhs) < 0 ? lhs : rhs;
}

/// For each block of an index's buckets, a lower bound of its keys' last update steps. An update
/// leaves the bounds valid, and finding the expired keys takes time that follows their number.
class ExpiryTree {
 public:
  ExpiryTree() = default;
  /// The bound of each block starts as `step`.
  ExpiryTree(std::int64_t block_count, std::uint32_t step);

  /// For a key of `step` that has been put into the block.
  void add_step(std::int64_t block_index, std::uint32_t step);

  /// Returns the block's new bound. It may call `add_step`.
  using ScanBlock = FunctionRef<std::uint32_t(std::int64_t block_index)>;
  /// Scans, in ascending order, the blocks that may have a key of `last_step` or earlier.
  void scan_blocks(std::uint32_t last_step, ScanBlock scan_block);

 private:
  void scan_node(std::size_t level, std::int64_t node_index, std::uint32_t last_step,
                 ScanBlock scan_block);

  /// Level 0 has the blocks' bounds. Each node above has the earliest of its children's.
  std::vector<std::vector<std::uint32_t>> levels_;
};

}  // namespace gradshard::detail
