#include "tests/simulation/workload/tables.h"

namespace gradshard::simulation {
namespace {

Tensor get_value_matrix(const Rows& rows) {
  return {rows.values, {std::ssize(rows.ids), kColumnCount}};
}

}  // namespace

Tables::Tables(Cluster& cluster, const Scenario& scenario)
    : cluster_(cluster), scenario_(scenario) {
  for (const TableOptions& options : scenario.tables) tables_.push_back(cluster.table(options));
}

void Tables::push_gradients(const RowsByTable& gradients) const {
  for (int table = 0; table < kTableCount; ++table) {
    const Rows& rows = gradients[table];
    if (rows.ids.empty()) continue;
    tables_[table].push(SelectedRows(rows.ids, get_value_matrix(rows), tables_[table].rows()));
  }
}

void Tables::assign_rows(int table_index, const Rows& rows) const {
  tables_[table_index].assign(rows.ids, get_value_matrix(rows));
}

void Tables::assign_weights(const Weights& weights) const {
  auto begin = weights.begin();
  for (int table = 0; table < kTableCount; ++table) {
    const auto end = begin + std::ssize(scenario_.ids[table]) * kColumnCount;
    assign_rows(table, {scenario_.ids[table], {begin, end}});
    begin = end;
  }
}

Ticket<Found> Tables::start_lookup() const {
  return cluster_.lookup_async({{tables_[kDenseTable], scenario_.ids[kDenseTable]},
                                {tables_[kHashedTable], scenario_.ids[kHashedTable]}});
}

Weights Tables::finish_lookup(Ticket<Found> lookup) {
  const Found found = lookup.wait();
  Weights weights;
  for (int table = 0; table < kTableCount; ++table)
    weights.append_range(found.values(table).to_vector<float>());
  return weights;
}

}  // namespace gradshard::simulation
