#include "metrics.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace ctr {
namespace {

/// log(1 + exp(x)), without overflow.
double softplus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

}  // namespace

void LogLoss::add_batch(const std::vector<float>& logits, const std::vector<bool>& is_clicked) {
  for (std::size_t row = 0; row < logits.size(); ++row)
    sum_ += softplus(is_clicked[row] ? -logits[row] : logits[row]);
  row_count_ += std::ssize(logits);
}

void Auc::add_batch(const std::vector<float>& logits, const std::vector<bool>& is_clicked) {
  for (std::size_t row = 0; row < logits.size(); ++row)
    (is_clicked[row] ? positive_logits_ : negative_logits_).push_back(logits[row]);
}

double Auc::compute_value() {
  if (positive_logits_.empty() || negative_logits_.empty())
    throw std::runtime_error("AUC requires test rows with both labels");
  std::ranges::sort(negative_logits_);
  double concordant_pair_count = 0;
  for (const float logit : positive_logits_) {
    const auto ties = std::ranges::equal_range(negative_logits_, logit);
    concordant_pair_count +=
        static_cast<double>(ties.begin() - negative_logits_.begin()) + 0.5 * ties.size();
  }
  return concordant_pair_count / static_cast<double>(positive_logits_.size()) /
         static_cast<double>(negative_logits_.size());
}

}  // namespace ctr
