#pragma once

#include <cstdint>

#include "server/transactions/transaction_scheduler.h"

// The log keeps disk space allocated beyond its last record. On a full disk, requests that start
// new work are rejected first, so that those that finish work can still be logged.

namespace gradshard::detail {

/// For a commit of each worker, and the error that ends a save or load.
inline std::int64_t get_commit_reserve_bytes(std::int64_t worker_count) {
  return 4096 + 128 * worker_count;
}

/// Also for each worker to abort, leave and join.
inline std::int64_t get_full_reserve_bytes(std::int64_t worker_count) {
  return get_commit_reserve_bytes(worker_count) + 4096 + 1024 * worker_count;
}

/// The space that must remain allocated after the record of this worker's request.
inline std::int64_t get_log_reserve_bytes(const TransactionScheduler& scheduler, int worker_index,
                                          Operation operation) {
  const int worker_count = scheduler.get_worker_count();
  switch (operation) {
    case Operation::commit:
    case Operation::task_result:
      return 0;
    case Operation::join:
    case Operation::leave:
    case Operation::repeat_barrier:
    case Operation::close_job:
    case Operation::open_job:
      return get_commit_reserve_bytes(worker_count);
    case Operation::abort:
      // Unless it releases another worker, repeated failures would only exhaust the reserve.
      for (int i = 0; i < worker_count; ++i) {
        if (i != worker_index && scheduler.get_open_transaction(i) != nullptr)
          return get_commit_reserve_bytes(worker_count);
      }
      [[fallthrough]];
    default:
      return get_full_reserve_bytes(worker_count);
  }
}

}  // namespace gradshard::detail
