#include "factorization_machine.h"

#include <cmath>
#include <numeric>
#include <utility>

namespace ctr {
namespace {

// Part indices in the result of `lookup_batch`.
constexpr int kWeightSumsPart = 0;
constexpr int kFactorsPart = 1;

gs::TableOptions make_table_options(const char* name, int dim, const gs::Initializer& init,
                                    const ModelOptions& options) {
  // With an initial accumulator of 0, even a tiny first gradient would move a weight by `lr`.
  return {.name = name,
          .dim = dim,
          .optimizer = gs::Adagrad{.lr = options.learning_rate, .initial_accumulator_value = 1},
          .init = init,
          .seed = options.seed,
          .hashed = gs::Hashed{.admit_after = options.admit_after}};
}

gs::RaggedTensor make_singleton_bags(const std::vector<std::int64_t>& keys) {
  std::vector<std::int64_t> row_splits(keys.size() + 1);
  std::ranges::iota(row_splits, 0);
  return {{row_splits}, keys};
}

float sigmoid(float logit) { return 1 / (1 + std::exp(-logit)); }

}  // namespace

FactorizationMachine::FactorizationMachine(gs::Cluster& cluster, const ModelOptions& options)
    : cluster_(cluster),
      dim_(options.dim),
      weights_(cluster.table(make_table_options("ctr_weights", 1, gs::Zeros{}, options))) {
  if (dim_ > 0)
    factors_ = cluster.table(make_table_options("ctr_factors", dim_, gs::Normal{}, options));
}

std::vector<float> FactorizationMachine::predict_logits(const Batch& batch) {
  return run_forward_pass(batch).logits;
}

std::vector<float> FactorizationMachine::train_step(const Batch& batch) {
  ForwardPass pass = run_forward_pass(batch);
  std::vector<float> logit_gradients(batch.size());
  for (std::int64_t row = 0; row < batch.size(); ++row)
    logit_gradients[row] = sigmoid(pass.logits[row]) - (batch.is_clicked[row] ? 1.F : 0.F);

  std::vector<gs::Tensor> gradients{gs::Tensor(logit_gradients, {batch.size(), 1})};
  if (factors_) gradients.push_back(compute_factor_gradients(batch, pass, logit_gradients));
  cluster_.step(pass.found, gradients);
  return std::move(pass.logits);
}

gs::Found FactorizationMachine::lookup_batch(const Batch& batch) {
  // The model needs only the sum of an impression's weights, but each factor vector separately.
  std::vector<gs::TableBags> parts{{weights_, gs::RaggedTensor({batch.row_splits}, batch.keys)}};
  if (factors_) parts.push_back({*factors_, make_singleton_bags(batch.keys)});
  return cluster_.pool(parts);
}

FactorizationMachine::ForwardPass FactorizationMachine::run_forward_pass(const Batch& batch) {
  const gs::Found found = lookup_batch(batch);
  ForwardPass pass{.found = found,
                   .logits = found.values(kWeightSumsPart).to_vector<float>(),
                   .factor_sums = std::vector<float>(batch.size() * dim_)};
  if (!factors_) return pass;

  // The interactions of a key with all preceding keys equal one dot product with their sum.
  const auto* factors = found.values(kFactorsPart).data<float>();
  for (std::int64_t row = 0; row < batch.size(); ++row) {
    float* sum = &pass.factor_sums[row * dim_];
    for (std::int64_t key_index = batch.row_splits[row]; key_index < batch.row_splits[row + 1];
         ++key_index) {
      const float* key_factors = &factors[key_index * dim_];
      pass.logits[row] += std::inner_product(key_factors, key_factors + dim_, sum, 0.F);
      for (std::int64_t i = 0; i < dim_; ++i) sum[i] += key_factors[i];
    }
  }
  return pass;
}

gs::Tensor FactorizationMachine::compute_factor_gradients(
    const Batch& batch, const ForwardPass& pass, const std::vector<float>& logit_gradients) const {
  const auto* factors = pass.found.values(kFactorsPart).data<float>();
  std::vector<float> gradients(batch.keys.size() * dim_);
  for (std::int64_t row = 0; row < batch.size(); ++row) {
    const float* sum = &pass.factor_sums[row * dim_];
    for (std::int64_t key_index = batch.row_splits[row]; key_index < batch.row_splits[row + 1];
         ++key_index) {
      for (std::int64_t i = 0; i < dim_; ++i) {
        gradients[key_index * dim_ + i] =
            logit_gradients[row] * (sum[i] - factors[key_index * dim_ + i]);
      }
    }
  }
  return {std::move(gradients), {std::ssize(batch.keys), dim_}};
}

}  // namespace ctr
