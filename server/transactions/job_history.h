#pragma once

#include <vector>

#include "server/engine/shard_engine.h"
#include "server/transactions/transaction_scheduler.h"

namespace gradshard::detail {

/// Keeps the progress of the unfinished jobs that other jobs have replaced, so that they can
/// resume.
class JobHistory {
 public:
  explicit JobHistory(std::vector<SuspendedJob> jobs = {}) : jobs_(std::move(jobs)) {}

  const std::vector<SuspendedJob>& get_jobs() const { return jobs_; }
  /// The step counts with which `job` would resume after the `current` job. Empty if it is new.
  std::vector<std::int64_t> find_step_counts(const JobOptions& job,
                                             const TransactionScheduler& current) const;
  /// Records the `current` job, and gives the tables the learning rates of the `next`.
  void switch_job(const TransactionScheduler& current, const JobConfig& next, ShardEngine& engine);

 private:
  std::vector<SuspendedJob> jobs_;
};

}  // namespace gradshard::detail
