#include "column_layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <map>
#include <numeric>
#include <ranges>
#include <string_view>

namespace ctr {
namespace {

/// The field indices of the names that differ only in their number, by that number.
using ColumnGroup = std::multimap<int, int>;

/// Keeps only letters and digits, in lower case.
std::string normalize_name(std::string_view name) {
  std::string normalized;
  for (const unsigned char c : name) {
    if (std::isalnum(c) != 0 || c >= 0x80) normalized += static_cast<char>(std::tolower(c));
  }
  return normalized;
}

bool is_label_name(std::string_view name) {
  constexpr auto kLabelNames = std::to_array<std::string_view>(
      {"label", "labels", "click", "clicked", "isclick", "isclicked", "target", "y"});
  return std::ranges::contains(kLabelNames, name);
}

std::map<std::string, ColumnGroup> group_numbered_names(const std::vector<std::string>& names) {
  constexpr std::size_t kMaxDigitCount = 9;
  std::map<std::string, ColumnGroup> groups;
  for (const auto [index, name] : std::views::enumerate(names)) {
    const std::size_t stem_size = name.find_last_not_of("0123456789") + 1;
    if (stem_size < name.size() && name.size() - stem_size <= kMaxDigitCount)
      groups[name.substr(0, stem_size)].emplace(std::stoi(name.substr(stem_size)), index);
  }
  return groups;
}

/// Returns nothing unless exactly one group has `size` names with consecutive numbers.
std::vector<int> find_group(const std::map<std::string, ColumnGroup>& groups, int size) {
  std::vector<int> indices;
  for (const ColumnGroup& group : groups | std::views::values) {
    const int first_number = group.begin()->first;
    if (!std::ranges::equal(group | std::views::keys | std::views::transform([&](int number) {
                              return number - first_number;
                            }),
                            std::views::iota(0, size))) {
      continue;
    }
    if (!indices.empty()) return {};
    indices.append_range(group | std::views::values);
  }
  return indices;
}

/// Returns the fields of the integers and categories, or nothing if the names do not identify them.
std::vector<int> find_features(const std::map<std::string, ColumnGroup>& groups) {
  std::vector<int> indices = find_group(groups, kIntegerFieldCount);
  indices.append_range(find_group(groups, kCategoryFieldCount));
  return indices.size() == kColumnCount - 1 ? indices : find_group(groups, kColumnCount - 1);
}

/// Returns the fields that can be the label: those named like one, or else all that remain.
std::vector<int> find_label_candidates(const std::vector<std::string>& names,
                                       const std::vector<int>& feature_indices) {
  const bool has_label_name = std::ranges::any_of(names, is_label_name);
  std::vector<int> indices;
  for (const auto [index, name] : std::views::enumerate(names)) {
    const bool is_id = name.empty() || name == "id" || name == "unnamed0";
    if (has_label_name ? is_label_name(name)
                       : !is_id && !std::ranges::contains(feature_indices, index)) {
      indices.push_back(index);
    }
  }
  return indices;
}

/// Without a complete set of numbered names, the position identifies a column. That requires that
/// no name contradicts its position.
std::expected<ColumnLayout, std::string> check_positions(const std::vector<std::string>& names) {
  bool is_positional = names.size() == kColumnCount &&
                       std::ranges::none_of(names | std::views::drop(1), is_label_name);
  std::string problem = "has ambiguous names";
  for (int column = kColumnCount - 1; column > 0; --column) {
    const std::string name = normalize_name(get_column_name(column));
    const auto count = std::ranges::count(names, name);
    if (count != 1) problem = fmt::format("has {} columns {}", count, get_column_name(column));
    is_positional = is_positional && count == (names[column] == name ? 1 : 0);
  }
  if (is_positional) return get_default_layout();
  return std::unexpected(fmt::format(
      "expected a header with the columns label, I1 to I13 and C1 to C26 in any order, but this "
      "line of {} fields {}",
      names.size(), problem));
}

}  // namespace

std::string get_column_name(int column) {
  if (column >= kFirstCategoryColumn) return fmt::format("C{}", column - kFirstCategoryColumn + 1);
  return column >= kFirstIntegerColumn ? fmt::format("I{}", column) : "label";
}

ColumnLayout get_default_layout() {
  ColumnLayout layout;
  std::ranges::iota(layout.field_indices, 0);
  return layout;
}

std::expected<ColumnLayout, std::string> parse_header(std::vector<std::string> names) {
  while (!names.empty() && names.back().empty()) names.pop_back();
  for (std::string& name : names) name = normalize_name(name);
  const auto groups = group_numbered_names(names);

  // pandas, R and Spark number all columns of a file that had no header.
  std::vector<int> indices = find_group(groups, kColumnCount);
  if (indices.empty()) {
    const std::vector<int> feature_indices = find_features(groups);
    if (feature_indices.empty()) return check_positions(names);
    indices = find_label_candidates(names, feature_indices);
    if (indices.size() != 1) {
      return std::unexpected(
          fmt::format("expected one column named label, but the header has {} that could be it",
                      indices.size()));
    }
    indices.append_range(feature_indices);
  }
  ColumnLayout layout{.field_count = names.size()};
  std::ranges::copy(indices, layout.field_indices.begin());
  return layout;
}

}  // namespace ctr
