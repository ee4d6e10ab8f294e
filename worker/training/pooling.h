#pragma once

#include <gradshard/ragged_tensor.h>

#include <span>

#include "worker/training/lookup_state.h"
#include "worker/training/training_context.h"

// The parts of a lookup, and what pooling adds to them: plans made in advance, means and weights.

namespace gradshard::detail {

/// Throws InvalidArgument.
void check_lookup_part(const Catalog& catalog, const LookupPart& part);
/// Rows are gathered on the GPU if any result is there.
Device choose_lookup_device(std::span<const LookupPart> parts);
PooledVector<PlanInput> make_plan_inputs(Context& context, const Planner& planner,
                                         std::span<const LookupPart> parts);
/// For the `ids` of a lookup that was not planned.
PooledVector<PlanInput> make_plan_inputs(const TrainingContext& worker, const LookupState& lookup,
                                         std::span<const Tensor> ids);

// These two throw InvalidArgument.
void check_weights(const std::optional<Tensor>& weights, const Tensor& ids, bool needs_gradient);
LookupPart make_pooled_part(const Catalog& catalog, int table_index, const RaggedTensor& bags,
                            const PoolOptions& options);
/// `context` is the worker's, or that of another thread.
std::shared_ptr<PlannedBags> plan_bags(const TrainingContext& worker, Context& context,
                                       std::span<const LookupPart> parts);
/// Returns the `bags` that a lookup on `device` keeps. It copies their weights unless it `owns`
/// them.
PoolingSpec retain_bags(Context& context, PoolingSpec bags, Device device, bool owns_weights);
Bags get_kernel_bags(const Catalog& catalog, const LookupState& lookup, std::size_t part_index,
                     const Tensor& output);

Tensor slice_columns(const Tensor& matrix, std::int64_t first_column, std::int64_t column_count);

/// Checks the `gradients` of the results, and returns each part's matrix with its bags' factors.
PooledVector<SumInput> make_gradient_inputs(const TrainingContext& worker,
                                            const LookupState& lookup,
                                            std::span<const Tensor> gradients);
Tensor compute_weight_gradient(const TrainingContext& worker, const LookupState& lookup,
                               int result_index, const Tensor& gradient);

}  // namespace gradshard::detail
