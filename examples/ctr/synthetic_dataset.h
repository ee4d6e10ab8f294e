#pragma once

#include <cstdint>
#include <string>

#include "click_dataset.h"

namespace ctr {

/// Deterministic impressions. Each user (C1) and advertisement (C2) belongs to one of two latent
/// groups, and users mostly click within their group. Neither field is predictive by itself, so
/// only a model with interactions can learn this. I1 has a small effect; the rest is noise.
class SyntheticDataset : public ClickDataset {
 public:
  /// Selects a range of one infinite sequence of rows.
  SyntheticDataset(std::int64_t first_row_index, std::int64_t row_count)
      : first_row_index_(first_row_index), row_count_(row_count) {}

  std::int64_t get_row_count() const override { return row_count_; }
  std::string describe_rows() const override {
    return std::to_string(row_count_) + " synthetic rows from " + std::to_string(first_row_index_);
  }
  Impression read_impression(std::int64_t row_index) override;

 private:
  std::int64_t first_row_index_;
  std::int64_t row_count_;
};

}  // namespace ctr
