#pragma once

#include <cstdint>
#include <vector>

namespace ctr {

/// The mean negative log likelihood of the labels.
class LogLoss {
 public:
  void add_batch(const std::vector<float>& logits, const std::vector<bool>& is_clicked);

  std::int64_t get_row_count() const { return row_count_; }
  double compute_value() const { return sum_ / static_cast<double>(row_count_); }

 private:
  double sum_ = 0;
  std::int64_t row_count_ = 0;
};

/// The probability that a positive example has a greater logit than a negative one. Ties count 0.5.
class Auc {
 public:
  void add_batch(const std::vector<float>& logits, const std::vector<bool>& is_clicked);

  /// Throws unless both labels have occurred.
  double compute_value();

 private:
  std::vector<float> positive_logits_;
  std::vector<float> negative_logits_;
};

}  // namespace ctr
