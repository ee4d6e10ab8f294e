#pragma once

#include <gradshard/tensor.h>

#include <cstdint>

namespace gradshard::detail {

/// Distinct rows of one table, grouped by shard: what a worker sends or requests.
struct ShardedRows {
  bool is_counted() const { return bounds.numel() > 0; }
  /// `array` is `ids` or `values`.
  Tensor slice_shard(const Tensor& array, int shard_index) const {
    const auto* first = bounds.data<std::int32_t>() + shard_index;
    return array.slice(first[0], first[1]);
  }

  int table_index = 0;
  Tensor ids = {};
  Tensor values = {};
  /// As `RowPlan::bounds`. It is empty for rows that only a GPU has counted, whose `ids` end in
  /// kNoRow.
  Tensor bounds = {};
  double learning_rate = 0;
  /// False while only a GPU knows whether an invalid id has cancelled the push.
  bool is_known_pushed = true;
};

}  // namespace gradshard::detail
