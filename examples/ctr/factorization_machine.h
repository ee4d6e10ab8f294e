#pragma once

#include <gradshard/gradshard.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "batch.h"

namespace ctr {

namespace gs = gradshard;

struct ModelOptions {
  /// 0 disables the factors, which gives logistic regression.
  int dim = 8;
  double learning_rate = 0.05;
  std::int64_t admit_after = 1;
  std::uint64_t seed = 1;
};

/// Each key has a weight and a vector of factors. An impression's logit is the sum of its keys'
/// weights, plus the dot product of the factors of each pair of its keys.
///
/// Every call is collective, and a batch may be empty.
class FactorizationMachine {
 public:
  FactorizationMachine(gs::Cluster& cluster, const ModelOptions& options);

  /// Returns one logit per impression.
  std::vector<float> predict_logits(const Batch& batch);
  /// Runs one optimizer step, and returns the logits from before the update.
  std::vector<float> train_step(const Batch& batch);

 private:
  struct ForwardPass {
    gs::Found found;
    std::vector<float> logits;
    /// `dim` elements per impression.
    std::vector<float> factor_sums;
  };

  gs::Found lookup_batch(const Batch& batch);
  ForwardPass run_forward_pass(const Batch& batch);
  gs::Tensor compute_factor_gradients(const Batch& batch, const ForwardPass& pass,
                                      const std::vector<float>& logit_gradients) const;

  gs::Cluster& cluster_;
  std::int64_t dim_;
  gs::Table weights_;
  std::optional<gs::Table> factors_;
};

}  // namespace ctr
