#include "worker/training/step_executor.h"

#include <algorithm>
#include <iterator>

#include "worker/client/rejected_steps.h"
#include "worker/training/input_checks.h"
#include "worker/training/pooling.h"

namespace gradshard::detail {
namespace {

bool has_duplicates(Context& context, std::span<const int> table_indices) {
  if (table_indices.size() < 2) return false;
  auto sorted = context.make_vector<int>();
  sorted.assign(table_indices.begin(), table_indices.end());
  std::ranges::sort(sorted);
  return std::ranges::adjacent_find(sorted) != sorted.end();
}

/// Moves the updates of GPU tables from `updates` to the result.
PooledVector<TableUpdate> extract_gpu_updates(Context& context, const Catalog& catalog,
                                              PooledVector<TableUpdate>& updates) {
  const auto is_on_gpu = [&](const TableUpdate& update) {
    return catalog.get_options(update.table_index).device.is_cuda();
  };
  auto gpu_updates = context.make_vector<TableUpdate>();
  if (std::ranges::all_of(updates, is_on_gpu)) {
    gpu_updates.swap(updates);
  } else {
    std::ranges::copy_if(updates, std::back_inserter(gpu_updates), is_on_gpu);
    std::erase_if(updates, is_on_gpu);
  }
  return gpu_updates;
}

/// The result holds no batch if there are no updates.
Expected<PreparedBatch> prepare_updates(ShardEngine& engine, Catalog& catalog,
                                        PooledVector<TableUpdate> updates) {
  if (updates.empty()) return {};
  return prepare_local_step(engine, catalog, {std::move(updates)});
}

/// Appends the second part of the step's payload, if it needs one.
void attach_beta1_values(const Catalog& catalog, PendingCall& step) {
  const auto get_beta1 = [&](const ShardedRows& rows) {
    return catalog.get_entry(rows.table_index).beta1;
  };
  if (std::ranges::none_of(step.tables,
                           [&](const auto& rows) { return get_beta1(rows).has_value(); }))
    return;
  std::vector<std::int64_t> parameters;
  parameters.reserve(step.tables.size());
  for (const ShardedRows& rows : step.tables) parameters.push_back(encode_beta1(get_beta1(rows)));
  step.payload.resize(sizeof(std::int64_t) * step.tables.size());
  step.payload += encode_table_parameters(parameters);
}

}  // namespace

void StepExecutor::push_rows(int table_index, const Tensor& ids, const Tensor& gradients) {
  const CatalogEntry& table = catalog.get_entry(table_index);
  check_ids(table, ids);
  check_rows(table, "gradients", gradients, ids.numel());
  SumInput gradient{reshape_to_matrix(context, gradients, table.options.dim)};
  const PlanInput input = planner.make_input(table_index, ids);
  buffer_gradients({&table_index, 1}, plan_push({&input, 1}, gradient.matrix.device()),
                   {&gradient, 1});
}

void StepExecutor::push_lookup(const LookupState& lookup, std::span<const Tensor> gradients) {
  auto inputs = make_gradient_inputs(*this, lookup, gradients);
  buffer_gradients(lookup.table_indices, get_plans(lookup), inputs);
}

void StepExecutor::discard_pushes(std::optional<int> table_index) {
  // A rejected step that is in flight returns its gradients to the buffer.
  ShardEngine* engine = queue.get_idle_client().get_local_engine();
  const auto is_discarded = [&](int index) { return index == table_index.value_or(index); };
  for (const auto& [rows, plan_storage] : buffer_.extract_tables(is_discarded)) {
    if (!rows.is_counted())
      engine->get_table(rows.table_index).get_optimizer().clear_push_flag(context);
  }
  (table_index ? last_table_discards_[*table_index] : last_full_discard_) = ++discard_count_;
}

PooledVector<RowPlan> StepExecutor::get_plans(const LookupState& lookup) {
  for (const int table_index : lookup.table_indices) planner.add_expected_push(table_index);
  if (lookup.ids.empty()) return {lookup.plans, context.make_vector<RowPlan>().get_allocator()};
  return plan_push(make_plan_inputs(*this, lookup, lookup.ids), lookup.ids.front().device());
}

PooledVector<RowPlan> StepExecutor::plan_push(std::span<const PlanInput> inputs, Device device) {
  const auto is_local_table = [&](const PlanInput& input) {
    return get_direct_engine({&input.table_index, 1}, device) != nullptr;
  };
  if (device.is_cpu() || !std::ranges::all_of(inputs, is_local_table))
    return planner.plan_and_count(inputs, device);
  planner.defer_gpu_check();
  return make_plans(context, inputs, device, RowCountMode::on_device);
}

void StepExecutor::buffer_gradients(std::span<const int> table_indices,
                                    std::span<const RowPlan> plans, std::span<SumInput> gradients) {
  Client& client = queue.get_client();
  client.check_can_write("push");
  for (std::size_t i = 0; i < table_indices.size(); ++i) {
    // The host has not waited for such a plan, so the GPU decides whether the push counts.
    if (plans[i].status != nullptr)
      gradients[i].step_state =
          client.get_local_engine()->get_table(table_indices[i]).get_optimizer().get_kernel_state();
  }
  const auto sums = sum_segments(context, plans, gradients);
  for (std::size_t i = 0; i < table_indices.size(); ++i) {
    BufferedPush push{{table_indices[i], plans[i].rows, sums[i], plans[i].bounds}};
    push.rows.is_known_pushed = push.rows.is_counted();
    if (!push.rows.is_known_pushed) push.plan_storage = plans[i].storage;
    buffer_.add_push(std::move(push));
  }
}

StartedStep StepExecutor::start_step(const StepOptions& options) {
  return start_buffered_step(buffer_.get_pushes().size(), options);
}

StartedStep StepExecutor::start_partial_step(std::vector<int> table_indices,
                                             const StepOptions& options) {
  std::ranges::sort(table_indices);
  const auto other_pushes = buffer_.extract_tables(
      [&](int table_index) { return !std::ranges::binary_search(table_indices, table_index); });
  const auto return_other_pushes = [&] {
    for (const BufferedPush& push : other_pushes) buffer_.add_push(push);
  };
  try {
    StartedStep step = start_step(options);
    return_other_pushes();
    return step;
  } catch (...) {
    return_other_pushes();
    throw;
  }
}

StartedStep StepExecutor::start_buffered_step(std::size_t kept_push_count,
                                              const StepOptions& options) {
  queue.get_client().check_can_write("step");
  if (queue.get_client().get_local_engine() != nullptr) {
    auto step = apply_locally(context.make_vector<TableUpdate>(), kept_push_count, options);
    if (!step) throw_status_error(step.error());
    return *std::move(step);
  }
  const auto call = queue.create_call(Operation::step);
  call->header.flags = {.use_mean_reduction = options.reduction == Reduction::mean,
                        .user_flag = options.raise_flag};
  call->tables = buffer_.sum_by_table();
  for (ShardedRows& rows : call->tables) {
    const CatalogEntry& table = catalog.get_entry(rows.table_index);
    call->unrounded_gradients.push_back(rows.values);
    rows.values = context.convert_dtype(rows.values, table.options.wire);
    rows.learning_rate = table.learning_rate;
  }
  buffer_.clear();
  attach_rejected_step_counts(catalog, *call);
  attach_beta1_values(catalog, *call);
  queue.start_call(call);
  return {.call = call};
}

// Merging and updating are one pass for local tables that get no other gradient in this step. On
// the CPU, their sums must also need no weights and no rounding.
bool StepExecutor::can_fuse(const LookupState& lookup, std::span<const RowPlan> plans) const {
  const std::span<const int> tables = lookup.table_indices;
  if (plans.empty() || get_direct_engine(tables, plans.front().get_device()) == nullptr)
    return false;
  const auto has_pushes = [&](int table_index) { return buffer_.has_table(table_index); };
  const auto is_rounded = [&](int table_index) {
    return catalog.get_options(table_index).wire != DType::float32;
  };
  const auto has_weights = [](const PoolingSpec& bags) { return bags.weights.numel() > 0; };
  return std::ranges::none_of(tables, has_pushes) && !has_duplicates(context, tables) &&
         (plans.front().get_device().is_cuda() || (std::ranges::none_of(tables, is_rounded) &&
                                                   std::ranges::none_of(lookup.bags, has_weights)));
}

StartedStep StepExecutor::start_step(const LookupState& lookup, std::span<const Tensor> gradients,
                                     const StepOptions& options) {
  auto inputs = make_gradient_inputs(*this, lookup, gradients);
  const auto plans = get_plans(lookup);
  const std::size_t earlier_push_count = buffer_.get_pushes().size();
  if (!can_fuse(lookup, plans)) {
    buffer_gradients(lookup.table_indices, plans, inputs);
    return start_buffered_step(earlier_push_count, options);
  }
  auto updates = context.make_vector<TableUpdate>();
  for (std::size_t i = 0; i < plans.size(); ++i) {
    const CatalogEntry& table = catalog.get_entry(lookup.table_indices[i]);
    inputs[i].matrix = ensure_contiguous_rows(context, inputs[i].matrix, plans[i].get_device());
    updates.push_back({.table_index = lookup.table_indices[i],
                       .learning_rate = table.learning_rate,
                       .ids = plans[i].rows,
                       .values = inputs[i],
                       .plan = &plans[i],
                       .is_known_pushed = plans[i].status == nullptr,
                       .wire = table.options.wire});
  }
  auto step = apply_locally(std::move(updates), earlier_push_count, options);
  if (step) return *std::move(step);
  buffer_gradients(lookup.table_indices, plans, inputs);
  throw_status_error(step.error());
}

void StepExecutor::append_buffered_updates(PooledVector<TableUpdate>& updates) {
  if (buffer_.get_pushes().empty()) return;
  for (const ShardedRows& rows : buffer_.sum_by_table()) {
    const CatalogEntry& table = catalog.get_entry(rows.table_index);
    const DType wire = table.options.wire;
    // A GPU rounds within the update, which reads only the rows that are in use.
    const bool rounds_in_update = rows.values.device().is_cuda() && table.options.device.is_cuda();
    updates.push_back(
        {.table_index = rows.table_index,
         .learning_rate = table.learning_rate,
         .ids = rows.ids,
         .values = {rounds_in_update ? rows.values : context.convert_dtype(rows.values, wire)},
         .is_known_pushed = rows.is_known_pushed,
         .wire = rounds_in_update ? wire : DType::float32});
  }
}

// Only the GPU knows whether an invalid id cancels the step, so host tables wait for its result.
Expected<StartedStep> StepExecutor::apply_locally(PooledVector<TableUpdate> updates,
                                                  std::size_t kept_push_count,
                                                  const StepOptions& options) {
  Client& client = queue.get_client();
  ShardEngine& engine = *client.get_local_engine();
  gpu_steps_.poll_totals();  // Before the step count is read, as it subtracts cancelled steps.
  append_buffered_updates(updates);
  auto gpu_updates = extract_gpu_updates(context, catalog, updates);
  const bool has_gpu_tables = !gpu_updates.empty();
  const bool has_host_tables = !updates.empty();
  const auto host_batch = prepare_updates(engine, catalog, std::move(updates));
  if (!host_batch) return std::unexpected(host_batch.error());
  const auto gpu_batch = prepare_updates(engine, catalog, std::move(gpu_updates));
  if (!gpu_batch) return std::unexpected(gpu_batch.error());

  StartedStep step{.report = {client.get_step_count() + 1, 0, options.raise_flag},
                   .is_empty = !has_gpu_tables && !has_host_tables};
  if (has_gpu_tables) {
    step.on_gpu.emplace(start_on_gpu(*gpu_batch, kept_push_count));
    if (!has_host_tables) return step;
    finish_on_gpu(step);
  } else if (has_host_tables) {
    check_deferred_ids(kept_push_count);
  }
  if (has_host_tables) {
    const StepStatus status = engine.apply_batches({&*host_batch, 1}).read_status(context, [] {});
    step.report.skipped_rows += status.skipped_row_count;
    queue.get_skipped_row_reporter().add_rows(status.skipped_row_count, step.report.step);
  }
  buffer_.clear();
  client.set_step_count(step.report.step);
  return step;
}

void StepExecutor::check_deferred_ids(std::size_t kept_push_count) try {
  planner.throw_deferred_gpu_error();
} catch (const InvalidArgument&) {
  buffer_.truncate_pushes(kept_push_count);
  throw;
}

GpuStep StepExecutor::start_on_gpu(const PreparedBatch& batch, std::size_t kept_push_count) {
  Client& client = queue.get_client();
  auto pushes = context.make_vector<BufferedPush>();
  pushes.append_range(buffer_.get_pushes().first(kept_push_count));
  gpu_steps_.begin_step();
  StepResult result = client.get_local_engine()->apply_batches({&batch, 1});
  buffer_.clear();
  client.set_step_count(client.get_step_count() + 1);
  return {std::move(result), std::move(pushes), gpu_steps_.get_cancelled_step_count(),
          discard_count_};
}

void StepExecutor::finish_on_gpu(StartedStep& step) {
  GpuStep on_gpu = std::move(step.on_gpu.value());
  step.on_gpu.reset();
  const StepStatus status = on_gpu.result.read_status(context, [] {});
  gpu_steps_.end_step(status);
  if (status.is_cancelled) {
    std::erase_if(on_gpu.pushes, [&](const BufferedPush& push) {
      return std::max(last_full_discard_, last_table_discards_[push.rows.table_index]) >
             on_gpu.discard_count;
    });
    buffer_.restore_valid_pushes(on_gpu.pushes);
    gpu_steps_.throw_cancellation(status.totals);
  }
  step.report.step -= status.totals.cancelled_step_count - on_gpu.cancelled_step_count;
  step.report.skipped_rows += status.skipped_row_count;
}

StepReport StepExecutor::finish_step(StartedStep step) {
  if (PendingCall* call = step.call.get()) {
    queue.finish_call(*call);
    return {call->step_count, call->reply.skipped_row_count, call->reply.flags.user_flag};
  }
  if (step.on_gpu) finish_on_gpu(step);
  if (!step.is_empty) return step.report;
  try {  // An empty step launches no kernel that could cancel it.
    planner.throw_deferred_gpu_error();
  } catch (const InvalidArgument&) {
    queue.get_client().set_step_count(queue.get_client().get_step_count() - 1);
    throw;
  }
  return step.report;
}

}  // namespace gradshard::detail
