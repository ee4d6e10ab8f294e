#include "server/transactions/job_history.h"

#include <algorithm>
#include <ranges>

#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

/// Empty for a job that has ended, or has no progress to keep.
std::vector<std::int64_t> get_step_counts(const TransactionScheduler& scheduler) {
  auto step_counts = scheduler.get_workers() | std::views::transform(&WorkerState::step_count) |
                     std::ranges::to<std::vector>();
  const bool has_ended = scheduler.get_config().options.name.empty() &&
                         std::ranges::all_of(scheduler.get_workers(), &WorkerState::has_left);
  if (has_ended || std::ranges::max(step_counts) == 0) return {};
  return step_counts;
}

}  // namespace

std::vector<std::int64_t> JobHistory::find_step_counts(const JobOptions& job,
                                                       const TransactionScheduler& current) const {
  if (current.get_config().options == job) return get_step_counts(current);
  const auto found = std::ranges::find(jobs_, job, &SuspendedJob::options);
  return found == jobs_.end() ? std::vector<std::int64_t>() : found->step_counts;
}

void JobHistory::switch_job(const TransactionScheduler& current, const JobConfig& next,
                            ShardEngine& engine) {
  SuspendedJob suspended{current.get_config().options, get_step_counts(current)};
  for (int i = 0; i < engine.get_table_count(); ++i) {
    OptimizerState& optimizer = engine.get_table(i).get_optimizer();
    const double initial_rate =
        get_optimizer_learning_rate(engine.get_table(i).get_options().optimizer);
    if (optimizer.get_learning_rate() == initial_rate) continue;
    suspended.learning_rates.emplace_back(i, optimizer.get_learning_rate());
    optimizer.set_learning_rate(engine.get_context(), initial_rate);
  }
  if (!suspended.step_counts.empty()) jobs_.push_back(std::move(suspended));

  const auto resumed = std::ranges::find(jobs_, next.options, &SuspendedJob::options);
  if (resumed == jobs_.end()) return;
  // A log of version 1 opens every job anew.
  if (!next.step_counts.empty()) {
    for (const auto& [table_index, rate] : resumed->learning_rates)
      engine.get_table(table_index).get_optimizer().set_learning_rate(engine.get_context(), rate);
  }
  jobs_.erase(resumed);
}

}  // namespace gradshard::detail
