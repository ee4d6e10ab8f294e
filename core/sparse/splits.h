#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <string_view>

#include "core/tensor/context.h"

// Operations on splits, which core/kernels/ops/split_ops.h defines. They require a `StreamScope`
// and contiguous tensors. Errors start with the array's `name`, and give flat positions.

namespace gradshard::detail {

/// Throws unless each row of `splits`, along its last axis, ascends from 0 to `size`.
void check_splits(Context& context, std::string_view name, const Tensor& splits, std::int64_t size);
/// Throws unless `indices` are below `limit` and ascend: strictly within `rows`, if that is given.
void check_ascending(Context& context, std::string_view name, const Tensor& indices,
                     std::int64_t limit, const std::int64_t* rows = nullptr);

/// See SplitSortedRows.
Tensor compute_row_splits(Context& context, const Tensor& row_ids, std::int64_t row_count,
                          DType dtype);
/// See ExpandSplits. The result is an int64 vector.
Tensor expand_splits(Context& context, const Tensor& splits, std::int64_t size,
                     IndexArray origins = {});

}  // namespace gradshard::detail
