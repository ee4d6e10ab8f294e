#pragma once

#include <map>
#include <set>
#include <string_view>
#include <vector>

#include "tests/simulation/workload/reference.h"

namespace gradshard::simulation {

/// By worker.
using Positions = std::vector<int>;

/// The positions that the service may have reached, both ends included.
struct PositionBounds {
  Positions min;
  Positions max;
};

/// Records which operations each worker has started and which were acknowledged, and derives from
/// that what a client may observe. It survives the workers' processes. The `check_` functions throw
/// InvariantViolation.
class JobModel {
 public:
  /// `previous` is the model of the job that this one replaces, or null.
  JobModel(const Scenario& scenario, const Job& job, const JobModel* previous);

  const Job& get_job() const { return job_; }

  /// False while it is unknown which unacknowledged operations of the previous job were applied.
  bool has_initial_state() const { return !states_.empty(); }
  /// Both must have been read after the replacement, and before any update by this job.
  void resolve_initial_state(const Weights& weights, const StepCounts& table_step_counts);

  void record_start(int worker, int operation_index);
  void record_acknowledgement(int worker, int operation_index);
  void record_restart(int worker);
  /// Returns false if the invalid call of this operation has been attempted before.
  bool claim_invalid_call(int operation_index);

  bool has_restarted_worker() const { return has_restarted_worker_; }
  /// Whether a worker other than `worker` has been restarted, and has not started a step since.
  bool is_other_worker_recovering(int worker) const;
  /// Whether `worker` has started an operation of `type` that is not acknowledged.
  bool is_in_operation(int worker, OperationType type) const;
  /// From what is acknowledged to what has been started.
  const PositionBounds& get_bounds() const { return bounds_; }
  /// The least that `worker` must see in a lookup that starts now, before `operation_index`.
  Positions get_min_visible_positions(int worker, int operation_index) const;
  /// Where a worker continues whose new cluster reports `step_count`, which is checked.
  int find_resume_position(int worker, std::int64_t step_count) const;

  /// Each weight must be bitwise identical to the reference at some position within `bounds`.
  void check_weights(std::string_view subject, const Weights& weights,
                     const PositionBounds& bounds) const;
  /// `weights` are those of the checkpoint that operation `save_index` wrote.
  void check_saved_weights(int save_index, const Weights& weights) const;
  /// By checkpoint name, the index of the last save that was acknowledged.
  const std::map<std::string, int>& get_acknowledged_saves() const { return acknowledged_saves_; }

 private:
  /// Whether all weights in the columns of `worker` equal the reference at `position`.
  bool matches_columns(const Weights& weights, int worker, int position) const;
  History find_final_history(const Weights& weights, const StepCounts& table_step_counts) const;
  int get_column_owner(std::size_t weight_index) const;

  const Scenario& scenario_;
  const Job& job_;
  const JobModel* previous_;
  std::vector<ReferenceState> states_;  // By position.
  PositionBounds bounds_;
  /// Unlike `bounds_.max`, not raised by another worker's assign or load.
  Positions started_positions_;
  /// By operation index. `max` is empty until the save is acknowledged.
  std::map<int, PositionBounds> save_bounds_;
  std::map<std::string, int> acknowledged_saves_;
  std::set<int> attempted_invalid_calls_;
  bool has_restarted_worker_ = false;
  std::set<int> recovering_workers_;
};

}  // namespace gradshard::simulation
