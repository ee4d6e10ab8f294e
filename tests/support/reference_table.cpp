#include "tests/support/reference_table.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace gradshard {
namespace {

double sum_squares(const std::vector<double>& row) {
  return std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
}

}  // namespace

void add_rows(RowSums& sums, const Ids& ids, const Floats& values, std::int64_t dim) {
  for (std::size_t i = 0; i < ids.size(); ++i) {
    std::vector<double>& sum = sums[ids[i]];
    sum.resize(dim);
    for (std::int64_t column = 0; column < dim; ++column) sum[column] += values[i * dim + column];
  }
}

ReferenceTable::ReferenceTable(TableOptions options, const Floats& weights)
    : options_(std::move(options)),
      weights_(weights.begin(), weights.end()),
      first_state_(weights.size()),
      second_state_(weights.size()) {
  if (const auto* optimizer_options = std::get_if<Adagrad>(&options_.optimizer)) {
    std::ranges::fill(first_state_, optimizer_options->initial_accumulator_value);
  }
  if (const auto* optimizer_options = std::get_if<Ftrl>(&options_.optimizer)) {
    std::ranges::fill(first_state_, optimizer_options->initial_accumulator_value);
  }
}

void ReferenceTable::push(const Ids& ids, const Floats& gradients) {
  has_push_ = true;
  add_rows(gradient_sums_, ids, gradients, options_.dim);
}

void ReferenceTable::step(double divisor) {
  if (std::exchange(has_push_, false)) ++step_count_;
  for (auto& [row, gradient] : gradient_sums_) {
    const double norm = std::sqrt(sum_squares(gradient)) / divisor;
    const double clip = std::min(1.0, options_.clip_norm.value_or(INFINITY) / norm);
    for (double& g : gradient) g *= clip / divisor;
    if (row != options_.padding_id) update_row(row, gradient);
  }
  gradient_sums_.clear();
}

void ReferenceTable::update_row(std::int64_t row, const std::vector<double>& gradient) {
  const Optimizer& optimizer = options_.optimizer;
  const double lr =
      std::visit([](const auto& optimizer_options) { return optimizer_options.lr; }, optimizer);
  for (std::int64_t column = 0; column < options_.dim; ++column) {
    const double g = gradient[column];
    double& w = weights_[row * options_.dim + column];
    double& first = first_state_[row * options_.dim + column];
    double& second = second_state_[row * options_.dim + column];
    w *= 1 - lr * options_.weight_decay;
    if (const auto* adagrad = std::get_if<Adagrad>(&optimizer)) {
      first += g * g;
      w -= lr * g / (std::sqrt(first) + adagrad->eps);
    } else if (const auto* rowwise = std::get_if<RowwiseAdagrad>(&optimizer)) {
      first += sum_squares(gradient) / static_cast<double>(options_.dim);
      w -= lr * g / (std::sqrt(first) + rowwise->eps);
    } else if (const auto* adam = std::get_if<Adam>(&optimizer)) {
      first = adam->beta1 * first + (1 - adam->beta1) * g;
      second = adam->beta2 * second + (1 - adam->beta2) * g * g;
      const double correction = std::sqrt(1 - std::pow(adam->beta2, step_count_)) /
                                (1 - std::pow(adam->beta1, step_count_));
      w -= lr * correction * first / (std::sqrt(second) + adam->eps);
    } else if (const auto* ftrl = std::get_if<Ftrl>(&optimizer)) {
      second += g - (std::sqrt(first + g * g) - std::sqrt(first)) / lr * w;
      first += g * g;
      w = (std::clamp(second, -ftrl->l1, ftrl->l1) - second) /
          ((std::sqrt(first) + ftrl->beta) / lr + 2 * ftrl->l2);
    } else {
      w -= lr * g;
    }
  }
}

void ReferenceTable::assign(const Ids& ids, const Floats& weights) {
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    std::copy_n(weights.begin() + i * options_.dim, options_.dim,
                weights_.begin() + ids[i] * options_.dim);
  }
}

void ReferenceTable::set_learning_rate(double lr) {
  std::visit([lr](auto& optimizer_options) { optimizer_options.lr = lr; }, options_.optimizer);
}

std::vector<double> ReferenceTable::lookup(const Ids& ids) const {
  std::vector<double> values;
  for (const std::int64_t id : ids) {
    std::copy_n(weights_.begin() + id * options_.dim, options_.dim, std::back_inserter(values));
  }
  return values;
}

// A large eps prevents the rounding error of a near-zero sum from causing a full-size update.
std::vector<Optimizer> make_all_optimizers() {
  return {Sgd{.lr = 0.05}, Adagrad{.lr = 0.1, .initial_accumulator_value = 0.01, .eps = 1e-2},
          RowwiseAdagrad{.lr = 0.1, .eps = 1e-2},
          Adam{.lr = 0.02, .beta1 = 0.8, .beta2 = 0.95, .eps = 1e-2},
          Ftrl{.lr = 0.1, .initial_accumulator_value = 0.2, .l1 = 0.05, .l2 = 0.1, .beta = 0.3}};
}

}  // namespace gradshard
