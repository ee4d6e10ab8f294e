#include "tests/simulation/workload/job_model.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <ranges>

#include "tests/simulation/environment/failure.h"

namespace gradshard::simulation {
namespace {

bool is_bitwise_identical(float left, float right) {
  return std::bit_cast<std::uint32_t>(left) == std::bit_cast<std::uint32_t>(right);
}

auto get_position_range(const PositionBounds& bounds, int worker) {
  return std::views::iota(bounds.min[worker], std::max(bounds.min[worker], bounds.max[worker] + 1));
}

void raise_to(int& position, int min_position) { position = std::max(position, min_position); }

void raise_all_to(Positions& positions, int min_position) {
  for (int& position : positions) raise_to(position, min_position);
}

}  // namespace

JobModel::JobModel(const Scenario& scenario, const Job& job, const JobModel* previous)
    : scenario_(scenario),
      job_(job),
      previous_(previous),
      bounds_{Positions(job.worker_count), Positions(job.worker_count)},
      started_positions_(job.worker_count) {
  if (previous == nullptr) states_ = run_reference(scenario, job, {});
}

void JobModel::resolve_initial_state(const Weights& weights, const StepCounts& table_step_counts) {
  states_ =
      run_reference(scenario_, job_, previous_->find_final_history(weights, table_step_counts));
}

// Each operation that was in doubt must have been applied on all shards or on none. A step may
// leave all weights unchanged, and still count toward a key's admission.
History JobModel::find_final_history(const Weights& weights,
                                     const StepCounts& table_step_counts) const {
  const auto workers = std::views::iota(0, job_.worker_count);
  if (job_.is_sync()) {
    for (const int position : get_position_range(bounds_, 0)) {
      const auto matches = [&](int worker) { return matches_columns(weights, worker, position); };
      const History& history = states_[position].history;
      if (std::ranges::all_of(workers, matches) && history.count_table_steps() == table_step_counts)
        return history;
    }
  } else {
    const auto has_matching_position = [&](int worker) {
      return std::ranges::any_of(get_position_range(bounds_, worker), [&](int position) {
        return matches_columns(weights, worker, position);
      });
    };
    // These tables have no optimizer state.
    if (std::ranges::all_of(workers, has_matching_position)) return {weights};
  }
  throw_violation("the replaced job left weights {}, which match no positions from {} to {}",
                  weights, bounds_.min, bounds_.max);
}

void JobModel::record_start(int worker, int operation_index) {
  const OperationType type = job_.operations[operation_index].type;
  raise_to(started_positions_[worker], operation_index + 1);
  raise_to(bounds_.max[worker], operation_index + 1);
  if (type == OperationType::assign || type == OperationType::load)
    raise_all_to(bounds_.max, operation_index + 1);
  if (type == OperationType::save) save_bounds_.try_emplace(operation_index, bounds_.min);
  if (type == OperationType::step) recovering_workers_.erase(worker);
}

void JobModel::record_restart(int worker) {
  has_restarted_worker_ = true;
  recovering_workers_.insert(worker);
}

bool JobModel::is_other_worker_recovering(int worker) const {
  return recovering_workers_.size() > recovering_workers_.count(worker);
}

void JobModel::record_acknowledgement(int worker, int operation_index) {
  const Operation& operation = job_.operations[operation_index];
  const bool is_collective = job_.is_sync() || operation.type == OperationType::barrier;
  if (is_collective && std::ranges::min(started_positions_) <= operation_index) {
    throw_violation("collective operation {} returned, but the workers have started only {}",
                    operation_index, started_positions_);
  }
  raise_to(bounds_.min[worker], operation_index + 1);
  if (job_.is_sync()) raise_all_to(bounds_.min, operation_index + 1);
  if (operation.type == OperationType::save && save_bounds_.at(operation_index).max.empty()) {
    save_bounds_.at(operation_index).max = bounds_.max;
    acknowledged_saves_[operation.checkpoint_name] = operation_index;
  }
}

bool JobModel::claim_invalid_call(int operation_index) {
  return attempted_invalid_calls_.insert(operation_index).second;
}

bool JobModel::is_in_operation(int worker, OperationType type) const {
  const int position = started_positions_[worker];
  return bounds_.min[worker] < position && job_.operations[position - 1].type == type;
}

Positions JobModel::get_min_visible_positions(int worker, int operation_index) const {
  Positions positions = bounds_.min;
  raise_to(positions[worker], operation_index);
  if (job_.is_sync()) raise_all_to(positions, operation_index);
  if (job_.consistency != Consistency::bounded) return positions;

  // The staleness bound: all others have finished the steps before this worker's last `staleness`.
  int position = operation_index;
  for (int step_count = 0; step_count < job_.staleness && position > 0;) {
    if (job_.operations[--position].type == OperationType::step) ++step_count;
  }
  for (int other = 0; other < job_.worker_count; ++other) {
    int required_position = std::min(position, job_.end_positions[other]);
    // Worker 0 may still be in a save that the others do not wait for.
    while (required_position > 0 &&
           job_.operations[required_position - 1].type != OperationType::step) {
      --required_position;
    }
    raise_to(positions[other], required_position);
  }
  return positions;
}

int JobModel::find_resume_position(int worker, std::int64_t step_count) const {
  for (const int position : get_position_range(bounds_, worker)) {
    if (job_.step_counts[position] != step_count) continue;
    // Only a step is known to be complete from the count. The other operations are idempotent.
    const bool follows_unacknowledged_step =
        position > bounds_.min[worker] && job_.operations[position - 1].type == OperationType::step;
    return follows_unacknowledged_step ? position : bounds_.min[worker];
  }
  throw_violation("steps() is {} after connecting, expected {} (acknowledged) to {} (started)",
                  step_count, job_.step_counts[bounds_.min[worker]],
                  job_.step_counts[bounds_.max[worker]]);
}

int JobModel::get_column_owner(std::size_t weight_index) const {
  return static_cast<int>(weight_index % kColumnCount) % job_.worker_count;
}

bool JobModel::matches_columns(const Weights& weights, int worker, int position) const {
  return std::ranges::all_of(std::views::iota(0UZ, weights.size()), [&](std::size_t i) {
    return get_column_owner(i) != worker ||
           is_bitwise_identical(weights[i], states_[position].weights[i]);
  });
}

void JobModel::check_weights(std::string_view subject, const Weights& weights,
                             const PositionBounds& bounds) const {
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const int worker = get_column_owner(i);
    const auto get_expected = [&](int position) { return states_[position].weights[i]; };
    const auto expected = get_position_range(bounds, worker) | std::views::transform(get_expected);
    const auto matches = [&](float value) { return is_bitwise_identical(value, weights[i]); };
    if (std::ranges::any_of(expected, matches)) continue;
    throw_violation("{}: row {}, column {} is {}, expected one of [{}] for positions {} to {}",
                    subject, i / kColumnCount, i % kColumnCount, weights[i],
                    fmt::join(expected, ", "), bounds.min[worker], bounds.max[worker]);
  }
}

void JobModel::check_saved_weights(int save_index, const Weights& weights) const {
  PositionBounds bounds = save_bounds_.at(save_index);
  if (bounds.max.empty()) bounds.max = bounds_.max;
  check_weights(fmt::format("checkpoint of operation {}", save_index), weights, bounds);
}

}  // namespace gradshard::simulation
