#pragma once

#include <array>
#include <cstddef>
#include <expected>
#include <string>
#include <vector>

#include "click_dataset.h"

namespace ctr {

// Criteo's columns. Column 0 is the label.
constexpr int kFirstIntegerColumn = 1;
constexpr int kFirstCategoryColumn = kFirstIntegerColumn + kIntegerFieldCount;
constexpr int kColumnCount = kFirstCategoryColumn + kCategoryFieldCount;

/// Returns "label", "I1" to "I13", or "C1" to "C26".
std::string get_column_name(int column);

/// Maps Criteo's columns to the fields of a file's lines.
struct ColumnLayout {
  std::array<int, kColumnCount> field_indices{};
  /// Includes the fields that are ignored, such as an id.
  std::size_t field_count = kColumnCount;
};

ColumnLayout get_default_layout();
/// Identifies the columns by their names. Returns an error message if they are ambiguous.
std::expected<ColumnLayout, std::string> parse_header(std::vector<std::string> names);

}  // namespace ctr
