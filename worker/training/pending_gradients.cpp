#include "worker/training/pending_gradients.h"

#include <algorithm>
#include <cmath>
#include <flat_map>
#include <utility>

#include "server/engine/gradient_norm.h"

namespace gradshard::detail {
namespace {

/// By table index.
using NormAccumulators = std::flat_map<int, NormAccumulator>;

NormOrder parse_norm_order(double order) {
  if (order == 1) return NormOrder::l1;
  if (order == 2) return NormOrder::l2;
  if (order != INFINITY)
    throw_error("compute_push_norms: order must be 1, 2 or inf, not {}", order);
  return NormOrder::infinity;
}

// Every worker names all tables, so that the shards can detect a mismatch.
void accumulate_on_shards(RequestQueue& queue, std::span<const ShardedRows> sums, NormOrder order,
                          NormAccumulators& accumulators) {
  const auto call = queue.create_call(Operation::compute_norms);
  for (auto sum = sums.begin(); const int table_index : accumulators.keys()) {
    const bool has_pushes = sum != sums.end() && sum->table_index == table_index;
    call->tables.push_back(has_pushes ? *sum++ : queue.make_empty_rows(table_index));
  }
  call->payload = encode_table_parameters(
      std::vector<std::int64_t>(accumulators.size(), std::to_underlying(order)));
  queue.start_call(call);
  queue.finish_call(*call);
  for (const std::string& payload : call->reply_payloads) {
    for (std::size_t i = 0; auto&& [table_index, accumulator] : accumulators)
      accumulator.add_accumulator(
          decode_record<NormAccumulator>(payload, sizeof accumulator * i++));
  }
}

}  // namespace

PushedRows read_pushes(const TrainingContext& worker, StepBuffer& buffer, int table_index) {
  const TableOptions& table = worker.catalog.get_options(table_index);
  worker.queue.complete_all_calls();  // A rejected step returns its gradients to the buffer.
  std::vector<std::int64_t> ids;
  std::vector<float> values;
  for (const ShardedRows& sum : buffer.sum_by_table({&table_index, 1})) {
    visit_gradient_rows(worker.context, table, sum.ids, sum.values,
                        [&](std::int64_t id, std::span<const float> row) {
                          ids.push_back(id);
                          values.append_range(row);
                        });
  }
  const Shape shape{std::ssize(ids), table.dim};
  return {std::move(ids), {std::move(values), shape}};
}

std::vector<double> compute_push_norms(const TrainingContext& worker, StepBuffer& buffer,
                                       std::span<const int> table_indices, double order,
                                       bool sums_workers) {
  const NormOrder norm_order = parse_norm_order(order);
  if (table_indices.empty()) return {};
  NormAccumulators accumulators;
  for (const int table_index : table_indices) accumulators.try_emplace(table_index);
  worker.queue.complete_all_calls();  // A rejected step returns its gradients to the buffer.
  auto sums = buffer.sum_by_table(accumulators.keys());
  for (ShardedRows& rows : sums) {
    const TableOptions& table = worker.catalog.get_options(rows.table_index);
    rows.values = worker.context.convert_dtype(rows.values, table.wire);
    if (!sums_workers)
      accumulators.at(rows.table_index)
          .add_rows(worker.context, norm_order, table, rows.ids, rows.values);
  }
  if (sums_workers) accumulate_on_shards(worker.queue, sums, norm_order, accumulators);
  std::vector<double> norms;
  norms.reserve(table_indices.size());
  for (const int table_index : table_indices)
    norms.push_back(accumulators.at(table_index).get_norm(norm_order));
  return norms;
}

}  // namespace gradshard::detail
