#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

namespace ctr {

constexpr int kIntegerFieldCount = 13;
constexpr int kCategoryFieldCount = 26;

/// An advertisement that was shown: one row of a click log.
struct Impression {
  bool is_clicked = false;
  std::array<std::optional<std::int64_t>, kIntegerFieldCount> integers;
  std::array<std::optional<std::uint32_t>, kCategoryFieldCount> categories;
};

/// Reads impressions on demand, because a dataset can be larger than memory.
class ClickDataset {
 public:
  ClickDataset() = default;
  ClickDataset(const ClickDataset&) = delete;
  ClickDataset& operator=(const ClickDataset&) = delete;
  virtual ~ClickDataset() = default;

  virtual std::int64_t get_row_count() const = 0;
  /// Identifies the rows and their order.
  virtual std::string describe_rows() const = 0;
  /// Fastest when `row_index` increases from call to call.
  virtual Impression read_impression(std::int64_t row_index) = 0;
};

}  // namespace ctr
