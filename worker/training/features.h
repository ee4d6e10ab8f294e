#pragma once

#include <gradshard/features.h>

#include <memory>
#include <span>

#include "worker/training/lookup_executor.h"

// Divides a batch of concatenated features into the parts of one lookup.

namespace gradshard::detail {

struct FeatureLookup {
  std::span<const Feature> features;
  std::span<const int> table_indices;  ///< One for each feature.
  const FeatureBatch& batch;
  const FeatureOptions& options;
  bool is_pooled = false;
};

/// As `LookupExecutor::start_lookup`.
std::shared_ptr<LookupState> start_feature_lookup(const TrainingContext& worker,
                                                  LookupExecutor& executor,
                                                  const FeatureLookup& request);

}  // namespace gradshard::detail
