#pragma once

#include <cstdint>

#include "click_dataset.h"
#include "factorization_machine.h"

namespace ctr {

struct TrainingOptions {
  int epoch_count = 1;
  /// Rows per step, across all workers.
  std::int64_t batch_size = 256;
};

// Both functions are collective. Only worker 0 prints.

/// Iterates over `dataset` in order, starting at step `cluster.steps()`.
void train_model(gs::Cluster& cluster, FactorizationMachine& model, ClickDataset& dataset,
                 const TrainingOptions& options);
void evaluate_model(const gs::Cluster& cluster, FactorizationMachine& model, ClickDataset& dataset);

}  // namespace ctr
