#include "server/engine/shard_engine.h"

#include "server/engine/combined_batch.h"
#include "server/protocol/request.h"

namespace gradshard::detail {

StepStatus StepResult::read_status(Context& context, FunctionRef<void()> wait_with_timeout) const {
  if (!is_on_gpu()) return on_host_;
  Backend& gpu = context.get_backend(on_gpu_.device());
  const Tensor host_copy = gpu.get_pinned_pool().allocate_tensor(on_gpu_.shape(), DType::byte);
  gpu.copy_bytes(on_gpu_.raw(), host_copy.mutable_raw(), on_gpu_.bytes());
  wait_with_timeout();
  gpu.synchronize();
  StepStatus status = *static_cast<const StepStatus*>(host_copy.raw());
  status.skipped_row_count += on_host_.skipped_row_count;
  return status;
}

ShardEngine::ShardEngine(Context& context, const ShardEngineOptions& options)
    : context_(context),
      shard_index_(options.shard_index),
      placement_(options.shard_count),
      capacity_(context, tables_, options.budget ? options.budget : get_process_budget(),
                options.charges_untouched_rows) {}

ShardTable& ShardEngine::get_table(int table_index) {
  if (!is_index_in_range(table_index, get_table_count()))
    throw_error("there is no table with index {}: the shard has {}", table_index, tables_.size());
  return tables_[table_index];
}

void ShardEngine::check_new_table(const TableOptions& options) {
  const std::int64_t slot_count = placement_.get_slot_count(options.rows);
  capacity_.check_new_table(options, slot_count);
  // The operating system or the GPU may have less memory than the budget.
  Tensor::empty({slot_count, get_slot_layout(options).get_bytes()}, DType::byte, options.device);
}

Expected<> ShardEngine::create_table(const TableOptions& options) {
  return capture_error([&] {
    capacity_.check_new_table(options, placement_.get_slot_count(options.rows));
    tables_.emplace_back(context_, options, placement_, shard_index_);
    capacity_.update_table_list();
  });
}

void ShardEngine::remove_tables_from(int table_index) {
  while (get_table_count() > table_index) tables_.pop_back();
  capacity_.update_table_list();
}

// Missing rows are initialized in the output, which must therefore have the table's format.
bool ShardEngine::can_convert(int table_index, bool is_pooled) {
  const ShardTable& table = get_table(table_index);
  return !table.get_index().can_grow() ||
         (!is_pooled && table.get_options().dtype == DType::float32);
}

void ShardEngine::read_rows(std::span<const TableLookup> lookups) {
  auto host_args = context_.make_vector<GatherKernelArgs>();
  auto gpu_args = context_.make_vector<GatherKernelArgs>();
  auto translated = context_.make_vector<std::pair<const TableLookup*, SlotSpan>>();
  for (const TableLookup& lookup : lookups) {
    const ShardTable& table = get_table(lookup.table_index);
    const TableOptions& options = table.get_options();
    ResidentRows resident = table.pin_for_lookup(context_, lookup.ids);
    const SlotSpan& indices = resident.indices;
    const bool is_translated = indices.values.data != lookup.ids.raw();
    (table.get_device().is_cpu() ? host_args : gpu_args)
        .push_back({.ids = indices.values,
                    .id_count = static_cast<std::uint32_t>(indices.size),
                    .row_count = indices.value_limit,
                    .placement = indices.placement,
                    .table_index = lookup.table_index,
                    .matrix = resident.rows,
                    .stride = table.get_layout().row_word_count,
                    .dim = lookup.converts ? options.dim
                                           : get_weight_word_count(options.dtype, options.dim),
                    .out = lookup.output.mutable_raw(),
                    .ids_copy = is_translated ? nullptr : lookup.ids_copy,
                    .dtype = lookup.converts ? options.dtype : DType::float32,
                    .bags = lookup.bags,
                    .allows_no_row = indices.may_have_missing_rows,
                    .out_dtype = lookup.output.dtype()});
    if (is_translated) translated.emplace_back(&lookup, std::move(resident.indices));
  }
  if (!gpu_args.empty()) context_.get_backend(Device::cuda()).gather_rows(gpu_args);
  context_.get_backend(Device::cpu()).gather_rows(host_args);

  for (const auto& [lookup, indices] : translated) {
    const ShardTable& table = tables_[lookup->table_index];
    const IndexArray ids = make_index_array(lookup->ids);
    if (lookup->ids_copy != nullptr)
      context_.get_backend(table.get_device())
          .for_each_element(CopyIndices{ids, {lookup->ids_copy}}, indices.size, 1);
    if (indices.may_have_missing_rows)
      table.get_initializer().initialize_missing_rows(context_, ids, indices, lookup->output);
  }
}

void ShardEngine::pull_rows(int table_index, const Tensor& ids, const Tensor& output) {
  if (ids.numel() == 0) return;
  const Device device = get_table(table_index).get_device();
  const bool is_staged = output.device() != device;
  const TableLookup lookup{
      table_index, context_.make_contiguous(ids, device),
      is_staged ? context_.allocate_tensor(output.shape(), output.dtype(), device) : output};
  read_rows({&lookup, 1});
  if (is_staged) context_.copy_tensor(lookup.output, output);
}

Expected<PreparedBatch> ShardEngine::prepare_batch(UpdateBatch batch,
                                                   const PreparedBatch* replaced) {
  PreparedBatch prepared = capacity_.add_batch(std::move(batch));
  return capacity_.reserve_growth({&prepared, 1}, replaced).transform([&] {
    return std::move(prepared);
  });
}

Expected<PooledVector<PreparedBatch>> ShardEngine::prepare_batches(std::span<UpdateBatch> batches) {
  auto prepared = context_.make_vector<PreparedBatch>();
  for (UpdateBatch& batch : batches) prepared.push_back(capacity_.add_batch(std::move(batch)));
  return capacity_.reserve_growth(prepared, nullptr).transform([&] { return std::move(prepared); });
}

StepResult ShardEngine::apply_batches(std::span<const PreparedBatch> batches) {
  capacity_.release_scratch();
  const UpdateBatch& first = batches.front().get_batch();
  if (first.kind == UpdateKind::step) {
    if (batches.size() == 1) return apply_step(first.tables, first.gradient_scale);
    return apply_step(CombinedBatch(*this, batches).get_updates(), first.gradient_scale);
  }
  for (const PreparedBatch& batch : batches) {
    for (const TableUpdate& update : batch.get_batch().tables) apply_update(first.kind, update);
  }
  return {};
}

void ShardEngine::apply_update(UpdateKind kind, const TableUpdate& update) {
  ShardTable& table = tables_[update.table_index];
  switch (kind) {
    case UpdateKind::reserve_keys:
      return capacity_.reserve_keys(update);
    case UpdateKind::assign:
      capacity_.consume_keys(update);
      return table.assign_weights(context_, update.ids, update.values.matrix);
    case UpdateKind::assign_optimizer_state:
      capacity_.consume_keys(update);
      return table.assign_optimizer_state(context_, update.ids, update.values.matrix);
    case UpdateKind::assign_key_counters:
      return table.assign_key_counters(context_, update.ids, update.values.matrix);
    case UpdateKind::erase_keys:
      return table.get_index().erase_ids(update.get_host_ids());
    case UpdateKind::step:
    case UpdateKind::compute_norms:
      break;
  }
}

StepResult ShardEngine::apply_step(std::span<const TableUpdate> updates, float gradient_scale) {
  auto host_args = context_.make_vector<UpdateKernelArgs>();
  auto gpu_args = context_.make_vector<UpdateKernelArgs>();
  auto temporaries = context_.make_vector<std::shared_ptr<void>>();
  const auto move_to = [&](const Tensor& tensor, Device device) {
    Tensor moved = context_.make_contiguous(tensor, device);
    if (moved.raw() != tensor.raw()) temporaries.push_back(moved.owner());
    return moved;
  };
  for (const TableUpdate& update : updates) {
    ShardTable& table = tables_[update.table_index];
    const Device device = table.get_device();
    table.get_optimizer().set_learning_rate(context_, update.learning_rate);
    table.get_optimizer().set_beta1(context_, update.beta1);
    const Tensor ids = move_to(update.ids, device);
    const RowPlan* plan = update.plan;
    if (update.rejected_step_count > 0 && table.get_index().can_grow())
      table.get_index().age_keys(update.rejected_step_count,
                                 {ids.data<std::int64_t>(), static_cast<std::size_t>(ids.numel())});
    ResidentRows resident = table.pin_for_step(context_, ids);
    const void* indices = resident.indices.values.data;
    UpdateKernelArgs& args = (device.is_cpu() ? host_args : gpu_args).emplace_back();
    const Segments distinct{.rows = ids.data<std::int64_t>(),
                            .id_count = static_cast<std::uint32_t>(ids.numel())};
    args.input = plan != nullptr
                     ? make_segment_sum_input(plan->segments, update.values, plan->bags)
                     : make_segment_sum_input(distinct, {move_to(update.values.matrix, device)});
    args.table = table.get_view(resident);
    args.scale = gradient_scale;
    args.is_known_pushed = update.is_known_pushed;
    if (plan != nullptr && !update.is_known_pushed) args.plan_status = plan->status;
    args.wire_dtype = update.wire;
    if (indices != ids.raw()) args.slots = static_cast<const std::int64_t*>(indices);
    if (resident.indices.owner) temporaries.push_back(std::move(resident.indices.owner));
  }
  StepResult result;
  if (!gpu_args.empty()) {
    Backend& gpu = context_.get_backend(Device::cuda());
    result.on_gpu_ = gpu.get_memory_pool().allocate_tensor({sizeof(StepStatus)}, DType::byte);
    gpu.update_rows(gpu_args, static_cast<StepStatus*>(result.on_gpu_.mutable_raw()));
  }
  context_.get_backend(Device::cpu()).update_rows(host_args, &result.on_host_);
  return result;
}

}  // namespace gradshard::detail
