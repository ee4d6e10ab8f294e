#include "server/engine/combined_batch.h"

#include <algorithm>
#include <ranges>

namespace gradshard::detail {
namespace {

struct WorkerUpdate {
  int table_index;
  std::size_t batch_index;
  const TableUpdate* update;

  auto operator<=>(const WorkerUpdate&) const = default;
};

/// Needs no copy if `parts` are consecutive in one allocation, which is how lockstep receives them.
Tensor concatenate_rows(Context& context, std::span<const Tensor> parts, Device device) {
  const Tensor& first = parts.front();
  const auto* end = static_cast<const std::byte*>(first.raw());
  std::int64_t row_count = 0;
  bool is_consecutive = first.device() == device && first.owner() != nullptr;
  for (const Tensor& part : parts) {
    is_consecutive &= part.raw() == end && part.owner() == first.owner() && part.is_contiguous();
    end = static_cast<const std::byte*>(part.raw()) + part.bytes();
    row_count += part.size(0);
  }
  const Shape shape = Shape{row_count}.joined(first.shape().from(1));
  if (is_consecutive) return {first.raw(), first.dtype(), shape, device, first.owner(), false};
  Tensor all = context.allocate_tensor(shape, first.dtype(), device);
  for (std::int64_t offset = 0; const Tensor& part : parts) {
    context.copy_tensor(part, all.slice(offset, offset + part.size(0)));
    offset += part.size(0);
  }
  return all;
}

}  // namespace

CombinedBatch::CombinedBatch(ShardEngine& engine, std::span<const PreparedBatch> batches)
    : updates_(engine.get_context().make_vector<TableUpdate>()),
      plans_(engine.get_context().make_vector<RowPlan>()) {
  Context& context = engine.get_context();
  auto all = context.make_vector<WorkerUpdate>();
  for (std::size_t i = 0; i < batches.size(); ++i) {
    for (const TableUpdate& update : batches[i].get_batch().tables)
      all.push_back({update.table_index, i, &update});
  }
  std::ranges::sort(all);

  // For the host and for a GPU: the tables with rows from several workers.
  std::array plan_inputs{context.make_vector<PlanInput>(), context.make_vector<PlanInput>()};
  auto ids = context.make_vector<Tensor>();
  auto values = context.make_vector<Tensor>();
  const auto has_same_table = [](auto a, auto b) { return a.table_index == b.table_index; };
  for (const auto parts : all | std::views::chunk_by(has_same_table)) {
    TableUpdate& combined = updates_.emplace_back(*parts.front().update);
    ids.clear();
    values.clear();
    for (const WorkerUpdate& part : parts) {
      combined.rejected_step_count =
          std::max(combined.rejected_step_count, part.update->rejected_step_count);
      if (part.update->ids.numel() == 0) continue;
      ids.push_back(part.update->ids);
      values.push_back(part.update->values.matrix);
    }
    if (ids.empty()) continue;
    const ShardTable& table = engine.get_table(combined.table_index);
    combined.ids = concatenate_rows(context, ids, table.get_device());
    combined.values.matrix = concatenate_rows(context, values, table.get_device());
    if (ids.size() == 1) continue;
    plan_inputs[table.get_device().is_cuda() ? 1 : 0].push_back(
        make_plan_input(table.get_options(), combined.table_index, combined.ids));
  }

  plans_.reserve(updates_.size());  // The updates point into it.
  for (const auto& inputs : plan_inputs | std::views::reverse) {
    if (inputs.empty()) continue;
    const Device device = inputs.front().ids.device();
    const auto plans = make_plans(
        context, inputs, device, device.is_cpu() ? RowCountMode::on_host : RowCountMode::on_device);
    for (const auto& [input, plan] : std::views::zip(inputs, plans)) {
      TableUpdate& update =
          *std::ranges::lower_bound(updates_, input.table_index, {}, &TableUpdate::table_index);
      update.plan = &plans_.emplace_back(plan);
      update.ids = plan.rows;
    }
  }
}

}  // namespace gradshard::detail
