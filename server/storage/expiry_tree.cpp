#include "server/storage/expiry_tree.h"

#include <algorithm>
#include <numeric>

namespace gradshard::detail {
namespace {

constexpr std::int64_t kChildCount = 16;  // One cache line of bounds.

}  // namespace

ExpiryTree::ExpiryTree(std::int64_t block_count, std::uint32_t step) {
  for (std::int64_t count = block_count; count > 1; count = (count + kChildCount - 1) / kChildCount)
    levels_.emplace_back(count, step);
  levels_.emplace_back(1, step);
}

void ExpiryTree::add_step(std::int64_t block_index, std::uint32_t step) {
  for (std::int64_t node_index = block_index; std::vector<std::uint32_t>& level : levels_) {
    std::uint32_t& bound = level[node_index];
    if (get_earlier_step(step, bound) == bound) return;
    bound = step;
    node_index /= kChildCount;
  }
}

void ExpiryTree::scan_blocks(std::uint32_t last_step, ScanBlock scan_block) {
  if (const std::uint32_t bound = levels_.back()[0]; get_earlier_step(bound, last_step) == bound)
    scan_node(levels_.size() - 1, 0, last_step, scan_block);
}

void ExpiryTree::scan_node(std::size_t level, std::int64_t node_index, std::uint32_t last_step,
                           ScanBlock scan_block) {
  if (level == 0) {
    levels_[0][node_index] = scan_block(node_index);
    return;
  }
  const std::vector<std::uint32_t>& children = levels_[level - 1];
  const std::int64_t first = node_index * kChildCount;
  const std::int64_t end = std::min(first + kChildCount, std::ssize(children));
  for (std::int64_t i = first; i < end; ++i) {
    if (get_earlier_step(children[i], last_step) == children[i])
      scan_node(level - 1, i, last_step, scan_block);
  }
  levels_[level][node_index] = std::accumulate(children.begin() + first, children.begin() + end,
                                               children[first], get_earlier_step);
}

}  // namespace gradshard::detail
