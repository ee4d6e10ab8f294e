#include "batch.h"

#include <algorithm>
#include <cmath>

namespace ctr {
namespace {

/// Every impression has this key, so its weight is the model's bias.
constexpr std::int64_t kBiasKey = 0;

/// `field_index` starts at 1, so no key collides with `kBiasKey`.
std::int64_t make_key(std::int64_t field_index, std::uint32_t value) {
  return field_index << 32 | value;
}

/// Counts are heavy-tailed, so buckets get wider as the magnitude increases.
std::uint32_t get_bucket_index(std::int64_t integer) {
  const double magnitude = std::abs(static_cast<double>(integer));
  const auto bucket =
      static_cast<std::uint32_t>(magnitude <= 2 ? magnitude : 2 + std::pow(std::log(magnitude), 2));
  return 2 * bucket + (integer < 0 ? 1 : 0);
}

void append_keys(const Impression& impression, std::vector<std::int64_t>& keys) {
  keys.push_back(kBiasKey);
  std::int64_t field_index = 1;
  for (const auto& integer : impression.integers) {
    if (integer) keys.push_back(make_key(field_index, get_bucket_index(*integer)));
    ++field_index;
  }
  for (const auto& category : impression.categories) {
    if (category) keys.push_back(make_key(field_index, *category));
    ++field_index;
  }
}

}  // namespace

Batch read_batch(ClickDataset& dataset, std::int64_t begin, std::int64_t end) {
  Batch batch;
  for (std::int64_t row = begin; row < std::min(end, dataset.get_row_count()); ++row) {
    const Impression impression = dataset.read_impression(row);
    batch.is_clicked.push_back(impression.is_clicked);
    append_keys(impression, batch.keys);
    batch.row_splits.push_back(std::ssize(batch.keys));
  }
  return batch;
}

}  // namespace ctr
