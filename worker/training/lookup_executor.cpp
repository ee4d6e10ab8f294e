#include "worker/training/lookup_executor.h"

#include <algorithm>
#include <ranges>

#include "worker/training/pooling.h"

namespace gradshard::detail {

std::shared_ptr<LookupState> LookupExecutor::start_lookup(std::span<const LookupPart> parts,
                                                          std::span<const RowPlan> plans) {
  auto lookup = context.make_shared<LookupState>(context, catalog.get_id());
  for (const LookupPart& part : parts) lookup->table_indices.push_back(part.table_index);
  lookup->plans.assign(plans.begin(), plans.end());
  try {
    prepare_lookup(parts, *lookup);
  } catch (const Error&) {
    return start_rejected_lookup(lookup->table_indices);
  }
  if (lookup->pull) queue.start_call(lookup->pull);
  return lookup;
}

std::shared_ptr<LookupState> LookupExecutor::start_lookup(
    std::span<const int> table_indices, FunctionRef<LookupPart(std::size_t)> make_part) {
  auto parts = context.make_vector<LookupPart>();
  try {
    for (std::size_t i = 0; i < table_indices.size(); ++i) parts.push_back(make_part(i));
  } catch (const Error&) {
    return start_rejected_lookup(table_indices);
  }
  return start_lookup(parts);
}

std::shared_ptr<LookupState> LookupExecutor::start_rejected_lookup(
    std::span<const int> table_indices) {
  auto lookup = context.make_shared<LookupState>(context, catalog.get_id());
  lookup->pull = queue.create_call(Operation::pull);
  lookup->pull->input_error = std::current_exception();
  for (const int table_index : table_indices)
    lookup->pull->tables.push_back(queue.make_empty_rows(table_index));
  queue.start_call(lookup->pull);
  return lookup;
}

void LookupExecutor::prepare_lookup(std::span<const LookupPart> parts, LookupState& lookup) {
  const Device device = choose_lookup_device(parts);
  ShardEngine* engine = get_direct_engine(lookup.table_indices, device);
  bool can_gather_directly = engine != nullptr;
  for (const LookupPart& part : parts) {
    check_lookup_part(catalog, part);
    const Shape shape = (part.bags ? Shape{part.bags->get_bag_count()} : part.ids.shape())
                            .joined({catalog.get_options(part.table_index).dim});
    lookup.values.push_back(
        part.output ? *part.output : context.allocate_tensor(shape, part.dtype, part.ids.device()));
    if (part.bags)
      lookup.bags.push_back(retain_bags(context, *part.bags, device, !lookup.plans.empty()));
    // Distinct rows take less memory, but a GPU would make the host wait for their count.
    const bool keeps_distinct_rows = part.bags && part.bags->keeps_rows && device.is_cpu();
    can_gather_directly = can_gather_directly && !keeps_distinct_rows &&
                          engine->can_convert(part.table_index, part.bags.has_value());
  }
  if (can_gather_directly) return gather_directly(*engine, parts, lookup, device);

  if (lookup.plans.empty())
    lookup.plans = planner.plan_and_count(make_plan_inputs(context, planner, parts), device);
  auto reads = context.make_vector<TableLookup>();
  if (engine == nullptr) lookup.pull = queue.create_call(Operation::pull);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    const int table_index = parts[i].table_index;
    const RowPlan& plan = lookup.plans[i];
    const WireFormat format = get_wire_format(catalog.get_options(table_index), Operation::pull);
    const Tensor& rows = lookup.distinct_rows.emplace_back(
        context.allocate_tensor({plan.rows.numel(), format.column_count}, format.dtype, device));
    if (engine == nullptr) {
      lookup.pull->tables.push_back({table_index, plan.rows, rows, plan.bounds});
    } else {
      reads.push_back({table_index, plan.rows, rows});
    }
  }
  if (engine == nullptr) return;
  engine->read_rows(reads);
  expand_rows(lookup);
}

void LookupExecutor::gather_directly(ShardEngine& engine, std::span<const LookupPart> parts,
                                     LookupState& lookup, Device device) {
  write_results(lookup, device, [&](std::span<const Tensor> outputs) {
    auto reads = context.make_vector<TableLookup>();
    bool expects_push = false;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      reads.push_back({.table_index = parts[i].table_index,
                       .ids = context.make_contiguous(parts[i].ids, device),
                       .output = outputs[i],
                       .converts = true,
                       .bags = get_kernel_bags(catalog, lookup, i, outputs[i])});
      expects_push |= planner.consume_expected_push(parts[i].table_index);
    }
    if (!lookup.plans.empty()) return engine.read_rows(reads);
    if (device.is_cuda() && expects_push && try_gather_and_plan(engine, reads, lookup, device))
      return;
    for (TableLookup& read : reads) {
      lookup.ids.push_back(context.allocate_tensor({read.ids.numel()}, DType::int64, device));
      read.ids_copy = lookup.ids.back().mutable_data<std::int64_t>();
    }
    engine.read_rows(reads);
  });
  if (std::ranges::any_of(lookup.bags, &PoolingSpec::keeps_rows))
    keep_rows(engine, parts, lookup, device);
  if (device.is_cpu()) {
    planner.throw_if_invalid_id(context, device);
  } else {
    planner.defer_gpu_check();
  }
}

void LookupExecutor::keep_rows(ShardEngine& engine, std::span<const LookupPart> parts,
                               LookupState& lookup, Device device) {
  auto reads = context.make_vector<TableLookup>();
  for (const auto& [part, bags] : std::views::zip(parts, lookup.bags)) {
    if (!bags.keeps_rows) continue;
    const std::int64_t dim = catalog.get_options(part.table_index).dim;
    bags.kept_ids = context.allocate_tensor({part.ids.numel()}, DType::int64, device);
    bags.kept_rows = context.allocate_tensor({part.ids.numel(), dim}, DType::float32, device);
    reads.push_back({.table_index = part.table_index,
                     .ids = context.make_contiguous(part.ids, device),
                     .output = bags.kept_rows,
                     .converts = true,
                     .ids_copy = bags.kept_ids.mutable_data<std::int64_t>()});
  }
  engine.read_rows(reads);
}

// The sort is bound by latency, so it overlaps well with the gather and the trainer's kernels.
bool LookupExecutor::try_gather_and_plan(ShardEngine& engine, std::span<const TableLookup> reads,
                                         LookupState& lookup, Device device) try {
  auto ids = context.make_vector<Tensor>();
  for (const TableLookup& read : reads) ids.push_back(read.ids);
  const auto inputs = make_plan_inputs(*this, lookup, ids);
  context.get_backend(device).plan_concurrently(
      [&] { lookup.plans = make_plans(context, inputs, device, RowCountMode::on_device); },
      [&] { engine.read_rows(reads); });
  return true;
} catch (const OutOfMemory&) {
  lookup.plans.clear();  // The lookup alone may still fit.
  return false;
}

Found LookupExecutor::finish_lookup(const std::shared_ptr<LookupState>& lookup) {
  if (const std::shared_ptr<PendingCall> pull = std::move(lookup->pull)) {
    queue.finish_call(*pull);
    expand_rows(*lookup);
  }
  return Found(lookup);
}

void LookupExecutor::expand_rows(LookupState& lookup) {
  if (lookup.plans.empty()) return;
  const Device device = lookup.plans.front().get_device();
  write_results(lookup, device, [&](std::span<const Tensor> outputs) {
    auto args = context.make_vector<GatherKernelArgs>();
    for (std::size_t i = 0; i < outputs.size(); ++i) {
      if (outputs[i].numel() == 0) continue;
      const TableOptions& table = catalog.get_options(lookup.table_indices[i]);
      const RowPlan& plan = lookup.plans[i];
      args.push_back({.ids = plan.inverse,
                      .id_count = plan.segments.id_count,
                      .row_count = plan.rows.numel(),
                      .placement = {},
                      .matrix = lookup.distinct_rows[i].data<float>(),
                      .stride = lookup.distinct_rows[i].size(1),
                      .dim = table.dim,
                      .out = outputs[i].mutable_raw(),
                      .dtype = table.dtype,
                      .bags = get_kernel_bags(catalog, lookup, i, outputs[i]),
                      .out_dtype = outputs[i].dtype()});
      args.back().bags.ids_of_rows = plan.segments.rows;
    }
    context.get_backend(device).gather_rows(args);
  });
  if (std::ranges::none_of(lookup.bags, &PoolingSpec::keeps_rows)) lookup.distinct_rows.clear();
}

// Kernels write rows on their own device: contiguous ones, or pooled ones with any row stride. The
// CPU's write only float32. Any other result gets a copy.
void LookupExecutor::write_results(const LookupState& lookup, Device device,
                                   FunctionRef<void(std::span<const Tensor>)> gather) {
  auto outputs = context.make_vector<Tensor>();
  for (const Tensor& result : lookup.values) {
    const bool has_dense_rows =
        !lookup.bags.empty() && result.rank() == 2 && result.strides()[1] == 1;
    const bool is_writable = result.device() == device &&
                             (device.is_cuda() || result.dtype() == DType::float32) &&
                             (result.is_contiguous() || has_dense_rows);
    outputs.push_back(
        is_writable ? result : context.allocate_tensor(result.shape(), DType::float32, device));
  }
  gather(outputs);
  for (std::size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].raw() != lookup.values[i].raw())
      context.copy_tensor(outputs[i], lookup.values[i]);
  }
}

}  // namespace gradshard::detail
