#pragma once

#include <gradshard/gradshard.h>

#include <functional>
#include <random>
#include <string>
#include <vector>

namespace gradshard {

/// Trains from `cluster.steps()` on, and returns all weights. Gradients depend on the rows that
/// were pulled, so a pull that sees one step too many or too few changes the result.
inline std::vector<float> run_chaos_training(Cluster& cluster, std::int64_t step_count,
                                             const std::function<void(std::int64_t)>& before_step) {
  constexpr std::int64_t kRowCount = 300;
  const Table wide_table =
      cluster.table({.name = "wide", .rows = kRowCount, .dim = 40, .optimizer = Adam{}});
  const Table narrow_table =
      cluster.table({.name = "narrow", .rows = kRowCount, .dim = 3, .optimizer = RowwiseAdagrad{}});
  std::vector<std::int64_t> ids(kRowCount);
  for (std::int64_t step = cluster.steps(); step < step_count; ++step) {
    before_step(step);
    std::mt19937_64 random(2 * step + cluster.rank());
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(random() % kRowCount);
    wide_table.set_learning_rate(0.1 / static_cast<double>(1 + step));

    Ticket<Found> gradient_lookup = narrow_table.lookup_async(ids);
    const Found found = cluster.lookup({{wide_table, ids}, {narrow_table, ids}});
    Ticket<Found> pre_step_lookup = narrow_table.lookup_async(ids);
    Ticket<StepReport> report =
        cluster.step_async(found, {found.values(0), gradient_lookup.wait().values()});
    if (pre_step_lookup.wait().values().to_vector<float>() != found.values(1).to_vector<float>())
      throw std::runtime_error("a lookup returned rows that a later step had updated");
    if (report.wait().step != step + 1)
      throw std::runtime_error("StepReport::step is not the previous step plus 1");
  }
  for (std::int64_t id = 0; id < kRowCount; ++id) ids[id] = id;
  std::vector<float> weights = wide_table.lookup(ids).values().to_vector<float>();
  for (const float weight : narrow_table.lookup(ids).values().to_vector<float>())
    weights.push_back(weight);
  return weights;
}

/// Returns the contents of chaos_worker's output file.
inline std::string serialize_weights(const std::vector<float>& weights) {
  return {reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float)};
}

}  // namespace gradshard
