#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "tests/support/device_fixture.h"

namespace gradshard {

/// Maps a row id to its float64 sum.
using RowSums = std::map<std::int64_t, std::vector<double>>;

void add_rows(RowSums& sums, const Ids& ids, const Floats& values, std::int64_t dim);

/// A single-process float64 implementation of a table. It shares no code with the library.
class ReferenceTable {
 public:
  ReferenceTable(TableOptions options, const Floats& weights);

  void push(const Ids& ids, const Floats& gradients);
  /// Gradients are divided by `divisor` first.
  void step(double divisor = 1);
  void assign(const Ids& ids, const Floats& weights);
  void set_learning_rate(double lr);

  const std::vector<double>& get_weights() const { return weights_; }
  std::vector<double> lookup(const Ids& ids) const;

 private:
  void update_row(std::int64_t row, const std::vector<double>& gradient);

  TableOptions options_;
  std::vector<double> weights_;
  std::vector<double> first_state_;
  std::vector<double> second_state_;
  RowSums gradient_sums_;
  bool has_push_ = false;
  int step_count_ = 0;
};

/// Returns one optimizer of each kind, with non-default hyperparameters.
std::vector<Optimizer> make_all_optimizers();

}  // namespace gradshard
