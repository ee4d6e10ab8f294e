#include "worker/training/pooling.h"

#include <ranges>

#include "core/sparse/splits.h"
#include "server/protocol/table_spec.h"
#include "worker/training/input_checks.h"

namespace gradshard::detail {
namespace {

Tensor copy_tensor(Context& context, const Tensor& tensor, DType dtype, Device device) {
  Tensor copy = context.allocate_tensor(tensor.shape(), dtype, device);
  context.copy_tensor(tensor, copy);
  return copy;
}

/// `gradient` is that of the result which contains the part.
SumInput make_gradient_input(const TrainingContext& worker, const LookupState& lookup,
                             std::size_t part_index, const Tensor& gradient) {
  const CatalogEntry& table = worker.catalog.get_entry(lookup.table_indices[part_index]);
  const std::int64_t dim = table.options.dim;
  if (lookup.joined && gradient.shape() != lookup.joined->matrix.shape())
    throw_error("gradients must have shape {}, not {}", to_string(lookup.joined->matrix.shape()),
                to_string(gradient.shape()));
  const Tensor rows =
      lookup.joined ? slice_columns(gradient, lookup.joined->offsets[part_index].first_column, dim)
                    : gradient;
  check_rows(table, "gradients", rows, lookup.values[part_index].numel() / dim);
  const Tensor matrix = reshape_to_matrix(worker.context, rows, dim);
  if (lookup.bags.empty()) return {matrix};
  return {matrix, lookup.bags[part_index].weights, lookup.bags[part_index].divisors};
}

/// Returns a plan in which each of the `kept_ids` is a separate row.
RowPlan make_identity_plan(Context& context, const PoolingSpec& bags) {
  const std::int64_t id_count = bags.kept_ids.numel();
  const Device device = bags.kept_ids.device();
  Backend& backend = context.get_backend(device);
  const Tensor positions = context.allocate_tensor({id_count}, DType::int64, device);
  backend.for_each_element(FillSequence{0, positions.mutable_data<std::int64_t>()}, id_count, 1);
  RowPlan plan;
  plan.storage = context.allocate_tensor({2, id_count}, DType::int32, device);
  const auto convert_indices = [&](const Tensor& indices, int storage_row) {
    const Tensor target = plan.storage[storage_row];
    backend.for_each_element(CopyIndices{make_index_array(indices), make_index_output(target)},
                             id_count, 1);
    return static_cast<const std::uint32_t*>(target.raw());
  };
  plan.segments = {.rows = bags.kept_ids.data<std::int64_t>(),
                   .order = convert_indices(positions, 0),
                   .id_count = static_cast<std::uint32_t>(id_count)};
  plan.inverse = {plan.segments.order, false};
  plan.bags = convert_indices(expand_splits(context, bags.splits, id_count), 1);
  return plan;
}

/// Adds the gradient of each weight of a part to `sums`.
void add_weight_gradient(const TrainingContext& worker, const LookupState& lookup,
                         std::size_t part_index, const Tensor& gradient, float* sums) {
  const TableOptions& table = worker.catalog.get_options(lookup.table_indices[part_index]);
  const PoolingSpec& bags = lookup.bags[part_index];
  SumInput input = make_gradient_input(worker, lookup, part_index, gradient);
  if (bags.weights.numel() == 0) return;
  const bool is_distinct = !lookup.distinct_rows.empty();
  const RowPlan plan =
      is_distinct ? lookup.plans[part_index] : make_identity_plan(worker.context, bags);
  const Tensor& table_rows = is_distinct ? lookup.distinct_rows[part_index] : bags.kept_rows;
  input.matrix = ensure_contiguous_rows(worker.context, input.matrix, table_rows.device());
  SegmentSumInput rows = make_segment_sum_input(plan.segments, input);
  Backend& backend = worker.context.get_backend(table_rows.device());
  const Tensor float32_rows = backend.widen_rows(rows);
  backend.for_each_element(
      ComputeWeightGradients{plan.segments.order, plan.bags, plan.inverse, plan.segments.rows,
                             get_padding(table), table_rows.data<float>(),
                             is_distinct ? table.dtype : DType::float32, table.dim,
                             static_cast<const float*>(rows.values), rows.stride, sums},
      plan.segments.id_count, 1);
}

}  // namespace

void check_lookup_part(const Catalog& catalog, const LookupPart& part) {
  const CatalogEntry& table = catalog.get_entry(part.table_index);
  check_ids(table, part.ids);
  if (!is_weight_type(part.dtype))
    throw_table_error(table, fmt::format("dtype must be float32, float16 or bfloat16, not {}",
                                         to_string(part.dtype)));
  if (!part.output) return;
  check_rows(table, "out", *part.output, part.bags ? part.bags->get_bag_count() : part.ids.numel());
  run_with_table_context(table, [&] { check_writable(*part.output); });
}

Device choose_lookup_device(std::span<const LookupPart> parts) {
  for (const LookupPart& part : parts) {
    if (const Device device = (part.output ? *part.output : part.ids).device(); device.is_cuda())
      return device;
  }
  return Device::cpu();
}

PooledVector<PlanInput> make_plan_inputs(Context& context, const Planner& planner,
                                         std::span<const LookupPart> parts) {
  auto inputs = context.make_vector<PlanInput>();
  for (const LookupPart& part : parts) {
    PlanInput& input = inputs.emplace_back(planner.make_input(part.table_index, part.ids));
    input.needs_inverse_index = true;
    if (part.bags) input.splits = part.bags->splits;
  }
  return inputs;
}

PooledVector<PlanInput> make_plan_inputs(const TrainingContext& worker, const LookupState& lookup,
                                         std::span<const Tensor> ids) {
  auto inputs = worker.context.make_vector<PlanInput>();
  for (std::size_t i = 0; i < ids.size(); ++i) {
    inputs.push_back(worker.planner.make_input(lookup.table_indices[i], ids[i]));
    if (!lookup.bags.empty()) inputs.back().splits = lookup.bags[i].splits;
  }
  return inputs;
}

void check_weights(const std::optional<Tensor>& weights, const Tensor& ids, bool needs_gradient) {
  if (needs_gradient && !weights)
    throw_error("weights_need_gradient is set, but there are no weights");
  if (weights && (weights->shape() != ids.shape() || !is_weight_type(weights->dtype())))
    throw_error(
        "weights must be {} elements of float32, float16 or bfloat16 in shape {}, not {} {}",
        ids.numel(), to_string(ids.shape()), to_string(weights->dtype()),
        to_string(weights->shape()));
}

LookupPart make_pooled_part(const Catalog& catalog, int table_index, const RaggedTensor& bags,
                            const PoolOptions& options) {
  run_with_table_context(catalog.get_entry(table_index), [&] {
    if (bags.num_axes() != 2) throw_error("bags must have 2 axes, not {}", bags.num_axes());
    check_weights(options.weights, bags.values(), options.weights_need_gradient);
  });
  return {table_index, bags.values(), options.out, options.dtype,
          PoolingSpec{bags.row_splits(1), options.pooling, options.weights.value_or(Tensor()),
                      options.weights_need_gradient}};
}

std::shared_ptr<PlannedBags> plan_bags(const TrainingContext& worker, Context& context,
                                       std::span<const LookupPart> parts) {
  const Device device = choose_lookup_device(parts);
  if (&context == &worker.context) {
    worker.planner.throw_deferred_gpu_error();
  } else if (device.is_cuda()) {
    throw_error("a plan for a GPU takes a stream, not a workspace");
  }
  auto planned = context.make_shared<PlannedBags>(context, worker.catalog.get_id());
  for (const LookupPart& part : parts) check_lookup_part(worker.catalog, part);
  planned->plans = worker.planner.plan_and_count(
      context, make_plan_inputs(context, worker.planner, parts), device);
  for (LookupPart part : parts) {
    // The ids stay on their device, which is that of the result unless there is an output.
    part.ids = copy_tensor(context, part.ids, part.ids.dtype(), part.ids.device());
    part.bags->weights = copy_tensor(context, part.bags->weights, DType::float32, device);
    planned->parts.push_back(std::move(part));
  }
  return planned;
}

PoolingSpec retain_bags(Context& context, PoolingSpec bags, Device device, bool owns_weights) {
  bags.splits = context.make_contiguous(bags.splits, device);
  if (!owns_weights && bags.weights.numel() > 0)
    bags.weights = copy_tensor(context, bags.weights, DType::float32, device);
  if (bags.pooling == Pooling::mean)
    bags.divisors = context.allocate_tensor({bags.get_bag_count()}, DType::float32, device);
  return bags;
}

Bags get_kernel_bags(const Catalog& catalog, const LookupState& lookup, std::size_t part_index,
                     const Tensor& output) {
  if (lookup.bags.empty()) return {};
  const PoolingSpec& bags = lookup.bags[part_index];
  const TableOptions& table = catalog.get_options(lookup.table_indices[part_index]);
  return {.splits = bags.splits.data<std::int32_t>(),
          .count = bags.get_bag_count(),
          .weights = bags.weights.numel() > 0 ? bags.weights.data<float>() : nullptr,
          .padding = get_padding(table),
          .divisors = bags.pooling == Pooling::mean ? bags.divisors.mutable_data<float>() : nullptr,
          .out_stride = output.is_contiguous() ? table.dim : output.strides()[0]};
}

Tensor slice_columns(const Tensor& matrix, std::int64_t first_column, std::int64_t column_count) {
  return matrix.transpose(0, 1).slice(first_column, first_column + column_count).transpose(0, 1);
}

PooledVector<SumInput> make_gradient_inputs(const TrainingContext& worker,
                                            const LookupState& lookup,
                                            std::span<const Tensor> gradients) {
  worker.catalog.check_id(lookup.catalog_id, "lookup");
  if (gradients.size() != lookup.get_results().size())
    throw_error("a lookup in {} tables requires as many gradients, not {}",
                lookup.get_results().size(), gradients.size());
  auto inputs = worker.context.make_vector<SumInput>();
  inputs.reserve(lookup.values.size());
  for (std::size_t i = 0; i < lookup.values.size(); ++i)
    inputs.push_back(make_gradient_input(worker, lookup, i, gradients[lookup.joined ? 0 : i]));
  return inputs;
}

Tensor compute_weight_gradient(const TrainingContext& worker, const LookupState& lookup,
                               int result_index, const Tensor& gradient) {
  worker.catalog.check_id(lookup.catalog_id, "lookup");
  if (!is_index_in_range(result_index, std::ssize(lookup.get_results())) || lookup.bags.empty() ||
      !lookup.bags[result_index].keeps_rows)
    throw_error("part {} of this lookup was not pooled with weights_need_gradient", result_index);
  const PoolingSpec& bags = lookup.bags[result_index];
  const Tensor result = worker.context.allocate_zeroed_tensor(
      {lookup.joined ? lookup.joined->id_count : bags.weights.numel()}, DType::float32,
      bags.splits.device());
  auto* sums = result.mutable_data<float>();
  if (lookup.joined) {
    for (const auto& [i, offsets] : std::views::enumerate(lookup.joined->offsets))
      add_weight_gradient(worker, lookup, i, gradient, sums + offsets.first_id);
  } else {
    add_weight_gradient(worker, lookup, result_index, gradient, sums);
  }
  return worker.context.make_contiguous(result, gradient.device());
}

}  // namespace gradshard::detail
