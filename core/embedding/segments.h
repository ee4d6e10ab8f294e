#pragma once

#include <cstdint>

#include "core/base/host_device.h"

namespace gradshard::detail {

/// The kernels' view of a plan: the distinct rows of a list of ids, and where each occurs.
struct Segments {
  /// The distinct rows, by shard and then ascending.
  const std::int64_t* rows = nullptr;
  /// Input positions grouped by row, ascending within a row. Null if the input is already grouped.
  const std::uint32_t* order = nullptr;
  /// Row `i` has `order[starts[i]]` up to `order[starts[i + 1]]`. Null if each row occurs once.
  /// Rows may be empty only without `order`; their sums are then zero or not written.
  const std::uint32_t* starts = nullptr;
  /// In the same memory as the arrays, so that a GPU need not synchronise with the host.
  const std::uint32_t* distinct_row_count = nullptr;
  std::uint32_t id_count = 0;
  /// An upper bound on the row count, which is exact if `distinct_row_count` is null.
  std::uint32_t capacity = id_count;

  GRADSHARD_HOST_DEVICE std::uint32_t get_row_count() const {
    return distinct_row_count != nullptr ? *distinct_row_count : capacity;
  }
  GRADSHARD_HOST_DEVICE std::uint32_t get_start(std::uint32_t row) const {
    return starts != nullptr ? starts[row] : row;
  }
  GRADSHARD_HOST_DEVICE std::uint32_t get_position(std::uint32_t occurrence) const {
    return order != nullptr ? order[occurrence] : occurrence;
  }

  /// The row that `order[occurrence]` belongs to, or `get_row_count()` past the last.
  GRADSHARD_HOST_DEVICE std::uint32_t find_row(std::int64_t occurrence) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = get_row_count(); low < high;) {
      const std::uint32_t middle = low + (high - low) / 2;
      if (starts[middle + 1] <= occurrence) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }
};

/// Views the splits of bags as segments, so that `find_row` finds the bag of a position.
GRADSHARD_HOST_DEVICE inline Segments make_bag_segments(const std::int32_t* splits,
                                                        std::uint32_t bag_count) {
  return {.starts = reinterpret_cast<const std::uint32_t*>(splits), .id_count = bag_count};
}

}  // namespace gradshard::detail
