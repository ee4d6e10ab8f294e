#pragma once

#include <vector>

#include "server/storage/slot_index.h"
#include "worker/training/training_context.h"

// What a table has besides its weights. assign.h overwrites the parts that have a value for each
// row.

namespace gradshard::detail {

/// Returns a matrix on the host, with a row for each of `ids`.
Tensor read_optimizer_state(const TrainingContext& worker, int table_index, const Tensor& ids);

std::int64_t read_table_step_count(const TrainingContext& worker, int table_index);
void set_table_step_count(const TrainingContext& worker, int table_index, std::int64_t step_count);

/// Returns the records of a hashed table's keys, in ascending order. If other workers change the
/// table meanwhile, that includes every key that it has throughout.
std::vector<KeyRecord> read_key_records(const TrainingContext& worker, int table_index);

}  // namespace gradshard::detail
