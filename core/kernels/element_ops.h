#pragma once

#include <variant>

#include "core/kernels/ops/bag_ops.h"
#include "core/kernels/ops/index_ops.h"
#include "core/kernels/ops/split_ops.h"
#include "core/kernels/ops/table_ops.h"
#include "core/kernels/ops/value_ops.h"

// Kernels whose elements are independent have one body, in core/kernels/ops/. A back end calls it
// for every (row, column) of a grid, in any order.

namespace gradshard::detail {

using ElementOp = std::variant<
    // bag_ops.h
    WidenRows, ComputeWeightGradients, ComputeBagLengths, ComputeInputSplits,
    // index_ops.h
    FlattenIndices, UnflattenIndices, LocateElements, CopyIndices, FindMaxIndex, FillSequence,
    FindLastOccurrences, FindKeys,
    // split_ops.h
    CheckSplits, CheckAscending, SplitSortedRows, ExpandSplits, ComputeRowExtents,
    // table_ops.h
    AssignRows, CopyUsedRows, FillColumns, InitializeWeights, SetLearningRate,
    // value_ops.h
    CopyStrided, ConvertElements, CopyMatrixElements, ComputeElementwise, ComputeAbsPowers,
    FlagDifferences>;

/// Calls `loop` with the body of `op`. That is `op` itself, unless it has `specialize`, which
/// selects a body once, outside the loop.
template <class Op, class Loop>
GRADSHARD_HOST_DEVICE void dispatch_body(const Op& op, const Loop& loop) {
  if constexpr (std::is_invocable_v<Op, std::int64_t, std::int64_t>) {
    loop(op);
  } else {
    op.specialize(loop);
  }
}

/// Returns `body` as a function of the column in row `i`. A body from `specialize` may accept a row
/// and return such a function: with the row's addresses hoisted, the loop over columns vectorises.
template <class Body>
GRADSHARD_HOST_DEVICE auto bind_row(const Body& body, std::int64_t i) {
  if constexpr (std::is_invocable_v<Body, std::int64_t>) {
    return body(i);
  } else {
    return [&body, i](std::int64_t column) { body(i, column); };
  }
}

}  // namespace gradshard::detail
