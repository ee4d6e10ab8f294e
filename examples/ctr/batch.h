#pragma once

#include <cstdint>
#include <vector>

#include "click_dataset.h"

namespace ctr {

/// Impressions as bags of keys, with one key per non-empty field.
struct Batch {
  std::vector<bool> is_clicked;
  std::vector<std::int64_t> keys;
  /// Impression `i` has the keys in [`row_splits[i]`, `row_splits[i + 1]`).
  std::vector<std::int64_t> row_splits{0};

  std::int64_t size() const { return std::ssize(is_clicked); }
};

/// Reads rows [`begin`, `end`), truncated at the end of `dataset`.
Batch read_batch(ClickDataset& dataset, std::int64_t begin, std::int64_t end);

}  // namespace ctr
