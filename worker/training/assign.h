#pragma once

#include <optional>

#include "worker/training/training_context.h"

namespace gradshard::detail {

/// Runs an `assign`, `assign_key_counters` or `erase_keys` with `header`, for `ids` or by default
/// for all rows. `rank_in_call` is this worker's index among the workers that take part in the
/// call.
void assign_rows(const TrainingContext& worker, const RequestHeader& header, int rank_in_call,
                 int table_index, const std::optional<Tensor>& ids, const Tensor& values);

}  // namespace gradshard::detail
