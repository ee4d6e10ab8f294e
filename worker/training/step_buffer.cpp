#include "worker/training/step_buffer.h"

#include <algorithm>
#include <iterator>
#include <ranges>

namespace gradshard::detail {

void StepBuffer::add_push(BufferedPush push) {
  const int table_index = push.rows.table_index;
  if (table_index >= std::ssize(push_counts_)) push_counts_.resize(table_index + 1);
  pushes_.push_back(std::move(push));
  ++push_counts_[table_index];
}

void StepBuffer::restore_pushes(std::span<const ShardedRows> pushes) {
  const std::ptrdiff_t later_end = std::ssize(pushes_);
  for (const ShardedRows& rows : pushes) add_push({rows});
  std::rotate(pushes_.begin() + static_cast<std::ptrdiff_t>(restored_push_count_),
              pushes_.begin() + later_end, pushes_.end());
  restored_push_count_ += pushes.size();
}

void StepBuffer::restore_valid_pushes(std::span<const BufferedPush> pushes) {
  const auto has_invalid_id = [&](const Tensor& plan_storage) {
    constexpr std::int64_t kStatusWordCount = sizeof(PlanStatus) / 4;
    const Tensor status =
        context_.make_contiguous(plan_storage.slice(0, kStatusWordCount), Device::cpu());
    return static_cast<const PlanStatus*>(status.raw())->invalid_id.exists();
  };
  auto valid_pushes = context_.make_vector<ShardedRows>();
  for (const auto& [rows, plan_storage] : pushes) {
    if (rows.is_known_pushed || !has_invalid_id(plan_storage))
      valid_pushes.emplace_back(rows).is_known_pushed = true;
  }
  restore_pushes(valid_pushes);
}

bool StepBuffer::has_table(int table_index) const {
  return table_index < std::ssize(push_counts_) && push_counts_[table_index] > 0;
}

void StepBuffer::truncate_pushes(std::size_t push_count) {
  for (; pushes_.size() > push_count; pushes_.pop_back())
    --push_counts_[pushes_.back().rows.table_index];
  restored_push_count_ = std::min(restored_push_count_, push_count);
}

PooledVector<BufferedPush> StepBuffer::extract_tables(FunctionRef<bool(int)> is_extracted) {
  const auto is_selected = [&](const BufferedPush& push) {
    return is_extracted(push.rows.table_index);
  };
  auto extracted = context_.make_vector<BufferedPush>();
  std::ranges::copy_if(pushes_, std::back_inserter(extracted), is_selected);
  restored_push_count_ -=
      std::ranges::count_if(get_pushes().first(restored_push_count_), is_selected);
  std::erase_if(pushes_, is_selected);
  for (const BufferedPush& push : extracted) push_counts_[push.rows.table_index] = 0;
  return extracted;
}

void StepBuffer::scale_table(int table_index, const Tensor& factor) {
  for (BufferedPush& push : pushes_) {
    Tensor& values = push.rows.values;
    if (push.rows.table_index != table_index || values.numel() == 0) continue;
    if (!push.rows.is_counted()) {  // Its unused rows are uninitialised, and must not be read.
      Tensor padded =
          context_.allocate_zeroed_tensor(values.shape(), DType::float32, values.device());
      context_.get_backend(values.device())
          .for_each_element(CopyUsedRows{push.rows.ids.data<std::int64_t>(), values.data<float>(),
                                         padded.mutable_data<float>(), values.size(1)},
                            values.size(0), values.size(1));
      values = std::move(padded);
    }
    // A GPU reads its own `factor`, as a column with a stride of 0.
    const bool is_on_gpu = factor.device().is_cuda() && values.device().is_cuda();
    const std::int64_t column_count = is_on_gpu ? 1 : values.size(1);
    const RowArray rows{values.raw(), column_count};
    ComputeElementwise op{Formula::product, DType::float32, rows, rows, {factor.raw(), 0}, 0, 0};
    if (!is_on_gpu)
      op = {Formula::scale,
            DType::float32,
            rows,
            rows,
            rows,
            *context_.make_contiguous(factor, Device::cpu()).data<float>(),
            0};
    context_.get_backend(values.device())
        .for_each_element(op, values.numel() / column_count, column_count);
  }
}

PooledVector<ShardedRows> StepBuffer::sum_by_table() {
  auto selected = context_.make_vector<const BufferedPush*>();
  selected.reserve(pushes_.size());
  for (const BufferedPush& push : pushes_) selected.push_back(&push);
  return sum_pushes(selected);
}

PooledVector<ShardedRows> StepBuffer::sum_by_table(std::span<const int> table_indices) {
  auto selected = context_.make_vector<const BufferedPush*>();
  for (const BufferedPush& push : pushes_) {
    if (std::ranges::binary_search(table_indices, push.rows.table_index)) selected.push_back(&push);
  }
  return sum_pushes(selected);
}

PooledVector<ShardedRows> StepBuffer::sum_pushes(std::span<const BufferedPush*> selected) {
  // With the addresses as keys, the sort is stable without allocating.
  std::ranges::sort(selected, {}, [](const BufferedPush* push) {
    return std::pair(push->rows.table_index, push);
  });
  auto tables = selected | std::views::chunk_by([](const auto* a, const auto* b) {
                  return a->rows.table_index == b->rows.table_index;
                });

  auto sums = context_.make_vector<ShardedRows>();
  auto on_host = context_.make_vector<ShardedRows*>();
  auto counted_on_gpu = context_.make_vector<ShardedRows*>();
  auto uncounted = context_.make_vector<ShardedRows*>();
  sums.reserve(std::ranges::distance(tables));
  const auto is_counted = [](const BufferedPush* push) { return push->rows.is_counted(); };
  for (const auto pushes : tables) {
    sums.push_back(pushes.size() == 1 ? pushes.front()->rows : concatenate_pushes(pushes));
    if (pushes.size() == 1) continue;
    auto& batch = std::ranges::all_of(pushes, is_counted) ? counted_on_gpu : uncounted;
    (sums.back().ids.device().is_cpu() ? on_host : batch).push_back(&sums.back());
  }
  merge_rows(on_host, RowCountMode::on_host);
  merge_rows(counted_on_gpu, RowCountMode::on_host);
  merge_rows(uncounted, RowCountMode::on_device);
  return sums;
}

ShardedRows StepBuffer::concatenate_pushes(std::span<const BufferedPush* const> buffered_pushes) {
  const auto pushes = buffered_pushes | std::views::transform(&BufferedPush::rows);
  const int table_index = pushes.front().table_index;
  const std::int64_t dim = pushes.front().values.size(1);
  std::int64_t size = 0;
  Device device = Device::cpu();
  for (const ShardedRows& push : pushes) {
    size += push.ids.numel();
    if (push.ids.device().is_cuda()) device = push.ids.device();
  }
  ShardedRows all{.table_index = table_index,
                  .ids = context_.allocate_tensor({size}, DType::int64, device),
                  .values = context_.allocate_tensor({size, dim}, DType::float32, device),
                  .is_known_pushed = std::ranges::any_of(pushes, &ShardedRows::is_known_pushed)};
  std::int64_t end = 0;
  for (const ShardedRows& push : pushes) {
    const std::int64_t first = std::exchange(end, end + push.ids.numel());
    context_.copy_tensor(push.ids, all.ids.slice(first, end));
    const Tensor values = all.values.slice(first, end);
    if (push.is_counted()) {
      context_.copy_tensor(push.values, values);
    } else {
      context_.get_backend(device).for_each_element(
          CopyUsedRows{push.ids.data<std::int64_t>(), push.values.data<float>(),
                       values.mutable_data<float>(), dim},
          end - first, dim);
    }
  }
  return all;
}

void StepBuffer::merge_rows(std::span<ShardedRows* const> tables, RowCountMode counting) {
  if (tables.empty()) return;
  auto plan_inputs = context_.make_vector<PlanInput>();
  auto sum_inputs = context_.make_vector<SumInput>();
  for (const ShardedRows* rows : tables) {
    plan_inputs.push_back(planner_.make_input(rows->table_index, rows->ids));
    plan_inputs.back().skips_no_row = true;
    sum_inputs.push_back({rows->values});
  }
  const auto plans = make_plans(context_, plan_inputs, tables.front()->ids.device(), counting);
  const auto sums = sum_segments(context_, plans, sum_inputs);
  for (const auto& [rows, plan, values] : std::views::zip(tables, plans, sums)) {
    rows->ids = plan.rows;
    rows->values = values;
    rows->bounds = plan.bounds;
  }
}

}  // namespace gradshard::detail
