#pragma once

#include <gradshard/gradshard.h>

#include "tests/compatibility/inputs.h"

// The training that the service fixtures were interrupted in. Their expected weights depend on
// every value in this file.

namespace gradshard::compatibility {

inline constexpr std::int64_t kServiceRowCount = 13;
inline constexpr std::int64_t kServiceDim = 3;
inline constexpr std::int64_t kServiceStepCount = 10;

inline std::vector<std::int64_t> get_all_ids(const Table& table) {
  std::vector<std::int64_t> ids(kServiceRowCount);
  for (std::int64_t i = 0; i < kServiceRowCount; ++i)
    ids[i] = table.options().hashed ? get_hashed_key(i) : i;
  return ids;
}

/// Pushes this worker's gradients for `step` to every table, and returns the step's options.
inline StepOptions push_gradients(Cluster& cluster, std::int64_t step) {
  constexpr std::int64_t kIdCount = 5;
  std::int64_t seed = 100 * step + 10 * std::int64_t{cluster.rank()};
  for (const Table& table : cluster.tables()) {
    // Every fixture contains step 1, so later steps depend on the recovered learning rate.
    if (step == 1) table.set_learning_rate(0.03);
    const std::vector<std::int64_t> all_ids = get_all_ids(table);
    std::vector<std::int64_t> ids(kIdCount);
    for (std::int64_t i = 0; i < kIdCount; ++i)
      ids[i] = all_ids[generate_integer(seed, i, kServiceRowCount)];
    table.push(table.lookup(ids),
               Tensor(generate_floats(seed, kIdCount * kServiceDim), {kIdCount, kServiceDim}));
    ++seed;
  }
  return {.reduction = step % 2 == 0 ? Reduction::mean : Reduction::sum,
          .raise_flag = step % 2 == 0 && cluster.rank() == 0};
}

inline StepReport train_step(Cluster& cluster) {
  return cluster.step(push_gradients(cluster, cluster.steps()));
}

inline void train_until(Cluster& cluster, std::int64_t step_count) {
  while (cluster.steps() < step_count) train_step(cluster);
}

/// The rows of `get_all_ids`, for each table in order of creation.
inline std::vector<float> read_all_weights(const Cluster& cluster) {
  std::vector<float> weights;
  for (const Table& table : cluster.tables()) {
    const auto rows = table.lookup(get_all_ids(table)).values().to_vector<float>();
    weights.insert(weights.end(), rows.begin(), rows.end());
  }
  return weights;
}

}  // namespace gradshard::compatibility
