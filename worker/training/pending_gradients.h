#pragma once

#include <gradshard/table.h>

#include <span>
#include <vector>

#include "worker/training/step_buffer.h"
#include "worker/training/training_context.h"

// Reads the gradients in a step buffer, and leaves them there.

namespace gradshard::detail {

PushedRows read_pushes(const TrainingContext& worker, StepBuffer& buffer, int table_index);

/// Returns the norm of each table's pending gradient. If a step `sums_workers`, the gradients are
/// sent to the shards, which sum them as that step would.
std::vector<double> compute_push_norms(const TrainingContext& worker, StepBuffer& buffer,
                                       std::span<const int> table_indices, double order,
                                       bool sums_workers);

}  // namespace gradshard::detail
