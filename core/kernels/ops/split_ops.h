#pragma once

#include <cstdint>

#include "core/kernels/indices.h"

// Element operations on splits. Row `r` of a ragged or compressed array is [`splits[r]`, `splits[r
// + 1]`). Each array of a batch has `row_count + 1` splits and `element_count` elements.

namespace gradshard::detail {

enum class SplitError : std::uint8_t {
  nonzero_first,
  descending,
  mismatched_last,
  out_of_range,
  unsorted
};

/// For a grid of batches x splits.
struct CheckSplits {
  IndexArray splits;
  std::int64_t row_count;
  std::int64_t element_count;
  InvalidIndex* invalid_index;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t batch, std::int64_t row) const {
    const std::int64_t position = batch * (row_count + 1) + row;
    const std::int64_t split = splits[position];
    const auto check_condition = [&](bool condition, SplitError error) {
      if (!condition) invalid_index->report_index(static_cast<int>(error), position, split);
    };
    check_condition(row > 0 || split == 0, SplitError::nonzero_first);
    check_condition(row == 0 || split >= splits[position - 1], SplitError::descending);
    check_condition(row < row_count || split == element_count, SplitError::mismatched_last);
  }
};

/// `indices` must be less than `limit` and ascending: strictly within each row if `rows` is set.
struct CheckAscending {
  IndexArray indices;
  std::int64_t limit;
  const std::int64_t* rows;
  InvalidIndex* invalid_index;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t i, std::int64_t /*column*/) const {
    const std::int64_t index = indices[i];
    if (!is_index_in_range(index, limit)) {
      invalid_index->report_index(static_cast<int>(SplitError::out_of_range), i, index);
    } else if (i > 0 && (rows != nullptr ? rows[i] == rows[i - 1] && index <= indices[i - 1]
                                         : index < indices[i - 1])) {
      invalid_index->report_index(static_cast<int>(SplitError::unsorted), i, index);
    }
  }
};

/// Computes splits from ascending `row_ids`, on a grid of (`element_count` + 1) x `lane_count`. The
/// lanes share the empty rows between two elements.
struct SplitSortedRows {
  IndexArray row_ids;
  std::int64_t element_count;
  std::int64_t row_count;
  IndexOutput splits;
  int lane_count;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t i, std::int64_t lane) const {
    const std::int64_t last = i < element_count ? row_ids[i] : row_count;
    for (std::int64_t row = (i > 0 ? row_ids[i - 1] + 1 : 0) + lane; row <= last;
         row += lane_count) {
      splits.set_index(row, i);
    }
  }
};

/// Writes each element's row, counted across all batches, on a grid of rows x `lane_count`. With
/// `origins`, it instead numbers a row's elements consecutively from `origins[row]`.
struct ExpandSplits {
  IndexArray splits;
  std::int64_t row_count;
  std::int64_t element_count;
  IndexArray origins;
  std::int64_t* out;
  int lane_count;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t lane) const {
    const std::int64_t batch = row < row_count ? 0 : row / row_count;
    const std::int64_t first = splits[row + batch];
    const std::int64_t end = splits[row + batch + 1];
    for (std::int64_t i = first + lane; i < end; i += lane_count) {
      out[batch * element_count + i] = origins.data != nullptr ? origins[row] + i - first : row;
    }
  }
};

struct ComputeRowExtents {
  IndexArray splits;
  IndexArray selected_rows;
  std::int64_t* origins;
  std::int64_t* lengths;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t i, std::int64_t /*column*/) const {
    origins[i] = splits[selected_rows[i]];
    lengths[i] = splits[selected_rows[i] + 1] - origins[i];
  }
};

}  // namespace gradshard::detail
