#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <string_view>

#include "core/base/throw_error.h"

namespace gradshard::detail {

/// The assigns to one table that have applied some of their rounds, but not the last. If a worker
/// never sends that, the table is unusable until it is assigned again, or loaded.
struct AssignProgress {
  /// Records a round of an assign of `row_count` rows, in which `worker_index` took part.
  void record_round(int worker_index, std::int64_t row_count, bool is_last) {
    // A larger count is that of an earlier assign, which the worker has abandoned.
    if (active_row_counts[worker_index] > row_count) interrupt_worker(worker_index);
    active_row_counts[worker_index] = row_count;
    if (!is_last) return;
    active_row_counts.erase(worker_index);
    has_initial_weights &= row_count == 0;
    if (row_count >= interrupted_row_count) interrupted_row_count = 0;
  }
  /// For a worker whose process has been replaced.
  void interrupt_worker(int worker_index) {
    if (const auto active = active_row_counts.extract(worker_index))
      interrupted_row_count = std::max(interrupted_row_count, active.mapped());
  }
  void interrupt_all_workers() {
    while (!active_row_counts.empty()) interrupt_worker(active_row_counts.begin()->first);
  }

  bool is_complete() const { return interrupted_row_count == 0 && active_row_counts.empty(); }
  /// For a lookup or step of `worker_index`, which need not wait for another worker's assign.
  void check_usable(std::string_view table_name, int worker_index) const {
    if (interrupted_row_count > 0 || active_row_counts.contains(worker_index))
      check_complete(table_name);
  }
  void check_complete(std::string_view table_name) const {
    if (is_complete()) return;
    std::int64_t row_count = interrupted_row_count;
    for (const auto& active : active_row_counts) row_count = std::max(row_count, active.second);
    throw_error(
        "table '{}' is partially assigned because an assign of {} rows has not finished; if its "
        "worker has failed, repeat that assign or load a checkpoint before using the table",
        table_name, row_count);
  }

  std::map<int, std::int64_t> active_row_counts = {};  ///< By worker index.
  std::int64_t interrupted_row_count = 0;              ///< Of the largest interrupted assign.
  bool has_initial_weights = false;                    ///< Whether no assign or load has finished.
};

}  // namespace gradshard::detail
