#pragma once

#include <optional>
#include <vector>

#include "tests/simulation/workload/tables.h"

namespace gradshard::simulation {

/// By table.
using StepCounts = std::vector<std::int64_t>;

/// What determines the weights and the optimizer state of all tables.
struct History {
  StepCounts count_table_steps() const;

  std::optional<Weights> initial_weights = {};
  std::vector<const Operation*> updates = {};  ///< Steps and assigns.
};

struct ReferenceState {
  History history;
  Weights weights;
};

/// Runs `job` without faults, files or network in a local cluster, with all workers in lockstep.
/// Returns the state at each position.
std::vector<ReferenceState> run_reference(const Scenario& scenario, const Job& job,
                                          const History& history);

}  // namespace gradshard::simulation
