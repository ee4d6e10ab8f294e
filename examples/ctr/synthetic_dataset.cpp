#include "synthetic_dataset.h"

#include <cmath>
#include <random>

namespace ctr {
namespace {

constexpr int kUserCount = 40;
constexpr int kAdvertisementCount = 40;

/// An injective hash whose values resemble Criteo's categories.
std::uint32_t hash_category(int category) { return (category + 1U) * 0x9e3779b1U; }

}  // namespace

Impression SyntheticDataset::read_impression(std::int64_t row_index) {
  // The standard specifies this engine's output, but not that of the distributions.
  std::mt19937_64 random(first_row_index_ + row_index);
  const auto draw_integer = [&](int limit) { return static_cast<int>(random() % limit); };
  const auto draw_bernoulli = [&](double probability) {
    return draw_integer(1'000'000) < probability * 1'000'000;
  };

  Impression impression;
  for (auto& integer : impression.integers) {
    if (draw_bernoulli(0.8)) integer = draw_integer(2 << draw_integer(8)) - 2;
  }
  for (int field_index = 0; field_index < kCategoryFieldCount; ++field_index) {
    if (draw_bernoulli(0.8))
      impression.categories[field_index] = hash_category(draw_integer(1 + field_index));
  }

  const int user = draw_integer(kUserCount);
  const int advertisement = draw_integer(kAdvertisementCount);
  impression.categories[0] = hash_category(user);
  impression.categories[1] = hash_category(advertisement);
  const bool is_same_group = user % 2 == advertisement % 2;
  const double logit = (is_same_group ? 0.5 : -3.5) + (impression.integers[0] > 2 ? 1 : 0);
  impression.is_clicked = draw_bernoulli(1 / (1 + std::exp(-logit)));
  return impression;
}

}  // namespace ctr
