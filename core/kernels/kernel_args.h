#pragma once

#include <gradshard/dtype.h>

#include <cstdint>

#include "core/embedding/optimizer_update.h"
#include "core/embedding/placement.h"
#include "core/embedding/sum_tree.h"
#include "core/kernels/indices.h"

// The arguments of a back end's kernels, one struct per table. All pointers are into one device.

namespace gradshard::detail {

/// Shared by the plans of one call, in device memory.
struct PlanStatus {
  InvalidIndex invalid_id;
  std::uint32_t finished_block_count = 0;  ///< Scratch for a GPU.
};

/// Sorts ids into distinct rows. An invalid id is reported, and empties all plans of the call.
struct PlanKernelArgs {
  IndexArray ids;
  std::uint32_t id_count = 0;
  std::int64_t row_count = 0;
  Placement placement;
  int table_index = 0;  ///< Reported with an invalid id.
  /// Whether kNoRow is skipped rather than invalid. It occurs only in lists on a GPU.
  bool skips_no_row = false;
  /// The ids are arbitrary 64-bit keys, sorted by `hash_key`. Only the CPU plans them.
  bool is_hashed = false;
  /// As in `Bags`, or null without bags.
  const std::int32_t* splits = nullptr;
  std::uint32_t bag_count = 0;

  // The results. `Segments` explains the first three.
  std::int64_t* rows = nullptr;  ///< `id_count` elements; a GPU pads them with kNoRow.
  std::uint32_t* order = nullptr;
  std::uint32_t* starts = nullptr;
  std::uint32_t* bounds = nullptr;  ///< As in RowPlan.
  std::int32_t* inverse = nullptr;  ///< If not null, each id's index in `rows`.
  std::uint32_t* bags = nullptr;    ///< With `splits`, the bag of each position in `order`.

  /// Orders rows by shard and then by id. The result is less than `get_key_limit()`.
  GRADSHARD_HOST_DEVICE std::uint64_t get_sort_key(std::int64_t id) const {
    return static_cast<std::uint64_t>(placement.get_shard(id)) * row_count + id;
  }
  GRADSHARD_HOST_DEVICE std::uint64_t get_key_limit() const {
    return static_cast<std::uint64_t>(placement.get_shard_count()) * row_count;
  }
};

/// A bag's rows are added from left to right in chunks of this size, and then the chunks' sums.
inline constexpr std::int64_t kBagChunkSize = 4096;

/// Bag `b` has the ids from `splits[b]` up to `splits[b + 1]`.
struct Bags {
  const std::int32_t* splits = nullptr;
  std::int64_t count = 0;
  const float* weights = nullptr;  ///< One for each id, or null.
  Padding padding = {};
  const std::int64_t* ids_of_rows = nullptr;  ///< Null if the matrix is the table.
  /// For means: receives each bag's divisor.
  float* divisors = nullptr;
  std::int64_t out_stride = 0;

  GRADSHARD_HOST_DEVICE bool is_padding(std::int64_t row) const {
    return padding.exists && padding.id == (ids_of_rows != nullptr ? ids_of_rows[row] : row);
  }
  GRADSHARD_HOST_DEVICE float get_weight(std::int64_t position) const {
    return weights != nullptr ? weights[position] : 1;
  }
};

/// `out[i] = matrix[get_slot(ids[i])]`, or with bags the sum of each bag's rows. An invalid id is
/// reported and reads as zeros. In one call, either all tables have bags or none has.
struct GatherKernelArgs {
  IndexArray ids;
  std::uint32_t id_count = 0;
  std::int64_t row_count = 0;
  Placement placement;
  int table_index = 0;
  const float* matrix = nullptr;
  std::int64_t stride = 0;
  std::int64_t dim = 0;
  void* out = nullptr;
  std::int64_t* ids_copy = nullptr;  ///< Optional.
  DType dtype = DType::float32;      ///< Of the matrix, whose `stride` counts four-byte words.
  Bags bags = {};
  bool allows_no_row = false;        ///< On the CPU: no id is reported, and kNoRow reads as zeros.
  DType out_dtype = DType::float32;  ///< Only a GPU writes other types.
};

/// A push whose plan the host has not checked. The GPU reports the plan's invalid id or, if there
/// is none, counts the push towards the table's next step.
struct UncheckedPush {
  const PlanStatus* plan_status = nullptr;  ///< Null for any other push.
  OptimizerStepState* step_state = nullptr;
};

/// `out[i]` = the sum of the plan's row `i`.
struct MergeKernelArgs {
  SegmentSumInput input;
  void* out = nullptr;
  UncheckedPush push = {};
};

/// `out` = a sparse matrix times a dense one, all non-empty and of one float type. The CPU accepts
/// `splits`, or `row_ids` in any order. A GPU requires the `row_ids` of coalesced entries, and
/// arrays that are aligned to 16 bytes.
struct ProductKernelArgs {
  DType dtype = DType::float32;
  std::int64_t row_count = 0;
  std::int64_t inner_size = 0;
  std::int64_t column_count = 0;
  std::int64_t entry_count = 0;
  IndexArray splits;
  IndexArray row_ids;
  IndexArray columns;  ///< Has the index type of `splits` or `row_ids`.
  const void* values = nullptr;
  const void* dense = nullptr;
  std::int64_t dense_stride = 0;  ///< At least `column_count`.
  void* out = nullptr;
};

/// A shard's part of a table. A hashed table has no `padding_id`, and a single-shard `placement`.
struct TableView {
  float* rows = nullptr;          ///< `get_row_word_count` words for each slot.
  float* accumulators = nullptr;  ///< For row-wise Adagrad, one for each slot.
  OptimizerStepState* step_state = nullptr;
  std::int64_t padding_id = kNoRow;
  Placement placement;
  OptimizerKind optimizer_kind = OptimizerKind::sgd;
  DType dtype = DType::float32;
  std::int64_t slot_count = 0;  ///< Only for a dense table.
};

/// The sums over a GPU's steps, for a host that does not wait for each. In device memory.
struct StepTotals {
  std::int64_t skipped_row_count = 0;
  std::int64_t cancelled_step_count = 0;
  std::int64_t cancelled_replay_count = 0;  ///< Of CUDA graphs. They are not counted as steps.
  InvalidIndex invalid_id;                  ///< The cause of the last cancellation.
};

/// The result of an update, in device memory.
struct StepStatus {
  std::int64_t skipped_row_count = 0;
  bool is_cancelled = false;  ///< See `Backend::set_step_totals`.
  StepTotals totals = {};     ///< They include this step's cancellation, but not its skipped rows.
};

/// Begins the table's step, then sums and applies each row. A row whose result is not finite is
/// skipped and counted. Only a GPU supports `input.weights`, `plan_status` and `wire_dtype`.
struct UpdateKernelArgs {
  SegmentSumInput input;
  TableView table;
  float scale = 1;
  bool is_known_pushed = true;
  DType wire_dtype = DType::float32;          ///< The type that each sum is rounded to.
  const PlanStatus* plan_status = nullptr;    ///< As in UncheckedPush.
  std::int64_t* skipped_row_count = nullptr;  ///< Set by the back end.
  StepTotals* totals = nullptr;               ///< Likewise, if it has any.
  /// For a hashed table: each row's slot, or kNoRow to skip the row.
  const std::int64_t* slots = nullptr;
};

}  // namespace gradshard::detail
