#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <span>

#include "core/tensor/context.h"

namespace gradshard::detail {

struct PlanInput {
  Tensor ids;  ///< Int32 or int64, of any shape, layout and device.
  std::int64_t row_count = 0;
  Placement placement = {};
  int table_index = 0;
  bool skips_no_row = false;
  bool needs_inverse_index = false;
  bool is_hashed = false;  ///< If true, every id is valid.
  /// The bags' splits, or empty without bags. Int32, on any device.
  Tensor splits = {};
};

/// One table's part of a plan: its distinct rows, grouped by shard, and where each occurs.
struct RowPlan {
  Segments segments;
  /// The distinct rows. An uncounted plan has one element per id, padded with kNoRow.
  Tensor rows;
  /// With `needs_inverse_index`, each id's index in `rows`.
  IndexArray inverse;
  /// For ids in bags, the bag of each position in `segments.order`.
  const std::uint32_t* bags = nullptr;
  /// Once counted, shard `s` has `rows[bounds[s]]` up to `rows[bounds[s + 1]]`. On the host.
  Tensor bounds;
  /// Once counted, whether any input had an invalid id, in which case no plan has rows.
  bool has_invalid_id = false;
  /// The device-side equivalent of `has_invalid_id`, if the plan is not counted.
  const PlanStatus* status = nullptr;
  Tensor storage;

  Device get_device() const { return rows.device(); }
};

/// Whether a plan's row count is copied to the host, which synchronises a GPU once.
enum class RowCountMode : std::uint8_t { on_host, on_device };

/// The device on which `make_plans` sorts `inputs`. Hashed keys are always sorted on the host.
Device get_sort_device(std::span<const PlanInput> inputs, Device device);

/// Plans all inputs together, for use on `device`. If an id is invalid, no plan has rows, and
/// `Context::consume_invalid_index` returns the id for the sort device.
PooledVector<RowPlan> make_plans(Context& context, std::span<const PlanInput> inputs, Device device,
                                 RowCountMode row_count_mode);

struct SumInput {
  Tensor matrix;  ///< One row per id or bag.
  // Float32 vectors on the plan's device, or empty.
  Tensor weights = {};   ///< One factor per id.
  Tensor divisors = {};  ///< One per row of `matrix`.
  /// Set for a push whose plan is not counted. See UncheckedPush.
  OptimizerStepState* step_state = nullptr;
};

/// Sums the rows of `inputs[i]` by the segments of `plans[i]`. Half-precision sums are float32.
PooledVector<Tensor> sum_segments(Context& context, std::span<const RowPlan> plans,
                                  std::span<const SumInput> inputs);

/// Returns `matrix` if it is on `device` and each row is contiguous, else a contiguous copy.
Tensor ensure_contiguous_rows(Context& context, const Tensor& matrix, Device device);

/// `input.matrix` must have contiguous rows. With `bags` (see RowPlan), it has one row per bag.
SegmentSumInput make_segment_sum_input(Segments segments, const SumInput& input,
                                       const std::uint32_t* bags = nullptr);

/// Arguments that copy the rows of `matrix` at `positions` to `out`. Both are contiguous float32.
GatherKernelArgs make_gather_args(IndexArray positions, const Tensor& matrix, const Tensor& out);

/// Throws unless `ids` has an index type and at most kMaxIdCount elements.
void check_id_list(const Tensor& ids);

}  // namespace gradshard::detail
