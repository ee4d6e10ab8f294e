#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "comm/polling.h"
#include "server/protocol/request.h"

// What a shard has counted since it was started.

namespace gradshard::detail {

struct LatencyHistogram {
  static constexpr std::array kUpperBounds{1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01,
                                           0.03, 0.1,  0.3,  1.0,  3.0,  10.0};

  void add_time_since(Clock::time_point start);

  std::array<std::int64_t, kUpperBounds.size() + 1> counts{};
  double total_seconds = 0;
};

struct TableMetrics {
  std::int64_t pulled_row_count = 0;
  std::int64_t pushed_row_count = 0;
  std::int64_t logged_bytes = 0;  ///< Since the last snapshot.
  LatencyHistogram pull_latency = {};
  LatencyHistogram step_latency = {};

  std::int64_t update_count = 0;
  std::vector<std::int64_t> update_counts_at_pull = {};  ///< For each worker.
  /// The updates between each push and its worker's last pull, summed over `push_count` pushes.
  std::int64_t total_staleness = 0;
  std::int64_t push_count = 0;

  std::optional<Clock::time_point> save_time = {};
};

struct ShardMetrics {
  /// `worker_index` is negative for a client that only reads.
  void record_pull(const Request& pull, Clock::time_point arrival_time, int worker_index,
                   int worker_count);
  void record_prepare(int worker_index);
  /// `requests` are those of the workers from `first_worker` on.
  void record_step(std::span<const Request> requests, int first_worker,
                   std::int64_t step_skipped_row_count);

  std::vector<TableMetrics> tables;
  std::vector<Clock::time_point> prepare_times;  ///< Of each worker's last transaction.
  LatencyHistogram sync_latency;
  std::int64_t skipped_row_count = 0;
  std::int64_t snapshot_count = 0;
};

}  // namespace gradshard::detail
