#include "server/durability/shard_metrics.h"

#include <algorithm>
#include <flat_set>

namespace gradshard::detail {

void LatencyHistogram::add_time_since(Clock::time_point start) {
  const double elapsed = std::chrono::duration<double>(Clock::now() - start).count();
  ++counts[std::ranges::lower_bound(kUpperBounds, elapsed) - kUpperBounds.begin()];
  total_seconds += elapsed;
}

void ShardMetrics::record_pull(const Request& pull, Clock::time_point arrival_time,
                               int worker_index, int worker_count) {
  for (const TableRows& rows : pull.tables) {
    TableMetrics& table = tables[rows.table_index];
    table.pulled_row_count += rows.ids.numel();
    table.pull_latency.add_time_since(arrival_time);
    if (worker_index < 0) continue;
    table.update_counts_at_pull.resize(worker_count, table.update_count);
    table.update_counts_at_pull[worker_index] = table.update_count;
  }
}

void ShardMetrics::record_prepare(int worker_index) {
  if (worker_index >= std::ssize(prepare_times)) prepare_times.resize(worker_index + 1);
  prepare_times[worker_index] = Clock::now();
}

void ShardMetrics::record_step(std::span<const Request> requests, int first_worker,
                               std::int64_t step_skipped_row_count) {
  skipped_row_count += step_skipped_row_count;
  std::flat_set<int> updated_tables;
  for (int worker_index = first_worker; const Request& request : requests) {
    for (const TableRows& rows : request.tables) {
      updated_tables.insert(rows.table_index);
      TableMetrics& table = tables[rows.table_index];
      table.pushed_row_count += rows.ids.numel();
      table.step_latency.add_time_since(prepare_times[worker_index]);
      if (worker_index >= std::ssize(table.update_counts_at_pull)) continue;
      table.total_staleness += table.update_count - table.update_counts_at_pull[worker_index];
      ++table.push_count;
    }
    ++worker_index;
  }
  for (const int table_index : updated_tables) ++tables[table_index].update_count;
}

}  // namespace gradshard::detail
