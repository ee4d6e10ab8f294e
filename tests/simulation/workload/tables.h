#pragma once

#include <gradshard/cluster.h>

#include <vector>

#include "tests/simulation/workload/scenario.h"

namespace gradshard::simulation {

/// The rows of `Scenario::ids`, table after table.
using Weights = std::vector<float>;

/// The tables of a scenario in one cluster, local or connected.
class Tables {
 public:
  /// Creates those that do not exist.
  Tables(Cluster& cluster, const Scenario& scenario);

  void push_gradients(const RowsByTable& gradients) const;
  void assign_rows(int table_index, const Rows& rows) const;
  void assign_weights(const Weights& weights) const;

  Ticket<Found> start_lookup() const;
  static Weights finish_lookup(Ticket<Found> lookup);
  Weights read_weights() const { return finish_lookup(start_lookup()); }

 private:
  Cluster& cluster_;
  const Scenario& scenario_;
  std::vector<Table> tables_;
};

}  // namespace gradshard::simulation
