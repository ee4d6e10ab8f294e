#include "tests/simulation/workload/reference.h"

#include <algorithm>

namespace gradshard::simulation {
namespace {

class ReferenceCluster {
 public:
  ReferenceCluster(const Scenario& scenario, const History& history)
      : cluster_(Cluster::local({.threads = 1})),
        tables_(cluster_, scenario),
        history_{history.initial_weights} {
    if (history.initial_weights) tables_.assign_weights(*history.initial_weights);
    for (const Operation* update : history.updates) apply_update(*update);
  }

  void apply_update(const Operation& update) {
    history_.updates.push_back(&update);
    for (const RowsByTable& rows : update.rows) {
      if (update.type == OperationType::step) {
        tables_.push_gradients(rows);
      } else {
        tables_.assign_rows(update.table_index, rows[update.table_index]);
      }
    }
    if (update.type == OperationType::step) cluster_.step();
  }

  ReferenceState get_state() const { return {history_, tables_.read_weights()}; }

 private:
  Cluster cluster_;
  Tables tables_;
  History history_;
};

}  // namespace

StepCounts History::count_table_steps() const {
  StepCounts step_counts(kTableCount);
  for (const Operation* update : updates) {
    for (int table = 0; update->type == OperationType::step && table < kTableCount; ++table) {
      const auto has_rows = [&](const RowsByTable& rows) { return !rows[table].ids.empty(); };
      if (std::ranges::any_of(update->rows, has_rows)) ++step_counts[table];
    }
  }
  return step_counts;
}

std::vector<ReferenceState> run_reference(const Scenario& scenario, const Job& job,
                                          const History& history) {
  std::optional<ReferenceCluster> cluster(std::in_place, scenario, history);
  std::vector<ReferenceState> states{cluster->get_state()};
  for (const Operation& operation : job.operations) {
    if (operation.type == OperationType::load) {
      cluster.emplace(scenario, states[operation.save_index].history);
    } else if (operation.type == OperationType::step || operation.type == OperationType::assign) {
      cluster->apply_update(operation);
    }
    states.push_back(cluster->get_state());
  }
  return states;
}

}  // namespace gradshard::simulation
