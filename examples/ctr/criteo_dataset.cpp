#include "criteo_dataset.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <ranges>
#include <stdexcept>

#include "../job_records.h"

namespace ctr {
namespace {

/// Returns nullopt unless all of `text` is a number.
template <class Number, class... Base>
std::optional<Number> parse_number(std::string_view text, Base... base) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, base...);
  if (error != std::errc() || end != text.end()) return {};
  return number;
}

/// Accepts the formats of pandas and R, such as 3.0 and 1e+05. Rejects 3.000, which can mean 3000.
std::optional<std::int64_t> parse_integer(std::string_view text) {
  const std::optional<double> number = parse_number<double>(text);
  if (!number || *number != std::trunc(*number) || std::abs(*number) >= 0x1p63) return {};
  if (text.ends_with(".000")) return {};
  return static_cast<std::int64_t>(*number);
}

bool is_missing(std::string_view text) {
  static constexpr auto kMarkers = std::to_array<std::string_view>(
      {"", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NULL", "null", "\\N"});
  return std::ranges::contains(kMarkers, text);
}

/// A row has a number in one field at least, its label.
bool is_header(const std::vector<std::string>& fields) {
  const auto is_number = [](const auto& text) { return parse_number<double>(text).has_value(); };
  if (std::ranges::none_of(fields, is_number)) {
    // An index column can be unnamed.
    return std::ranges::count_if(fields | std::views::take(kFirstCategoryColumn), is_missing) <= 1;
  }
  // pandas numbers unnamed columns from 0.
  return std::ranges::all_of(std::views::iota(0, kColumnCount), [&](int column) {
    return std::ranges::contains(fields, std::to_string(column));
  });
}

std::uint32_t add_to_crc(std::uint32_t crc, const Impression& impression) {
  std::array<std::int64_t, kColumnCount> values{impression.is_clicked ? 1 : 0};
  for (int i = 0; i < kIntegerFieldCount; ++i)
    values[kFirstIntegerColumn + i] = impression.integers[i].value_or(INT64_MIN);
  for (int i = 0; i < kCategoryFieldCount; ++i) {
    const auto& category = impression.categories[i];
    values[kFirstCategoryColumn + i] = category ? *category : INT64_MIN;
  }
  return examples::compute_crc(values, crc);
}

}  // namespace

CriteoDataset::CriteoDataset(const std::string& path) : reader_(path) {
  has_header_ = reader_.read_record() && is_header(reader_.parse_fields());
  if (has_header_) {
    const auto layout = parse_header(reader_.parse_fields());
    if (!layout) reader_.throw_line_error(layout.error());
    layout_ = *layout;
  }
  for (rewind(); reader_.read_record(); ++row_count_) {
    const Impression impression = parse_impression();
    click_count_ += impression.is_clicked ? 1 : 0;
    crc_ = add_to_crc(crc_, impression);
  }
  if (row_count_ == 0) throw std::runtime_error(path + " has no rows");
  rewind();
}

std::string CriteoDataset::describe_rows() const {
  return fmt::format("{} rows with CRC {:08x}", row_count_, crc_);
}

Impression CriteoDataset::parse_impression() {
  const std::vector<std::string>& fields = reader_.parse_fields();
  // If only some rows had a trailing delimiter, it could be a stray one that shifts their fields.
  if (field_count_ == 0) field_count_ = std::max(fields.size(), layout_.field_count);
  const bool has_unnamed_value =
      !std::ranges::all_of(fields | std::views::drop(layout_.field_count),
                           [](const auto& text) { return text.empty(); });
  if (fields.size() != field_count_ || has_unnamed_value) {
    reader_.throw_line_error(fmt::format(
        "expected {} fields (a label, {} integers, {} categories), but found {}; every row must "
        "have the same columns, and additional columns require a header",
        has_unnamed_value ? layout_.field_count : field_count_, kIntegerFieldCount,
        kCategoryFieldCount, fields.size()));
  }
  const auto get_field = [&](int column) -> std::string_view {
    return fields[layout_.field_indices[column]];
  };
  const auto reject_field = [&](int column, std::string_view expected) {
    reader_.throw_line_error(
        fmt::format("{} (field {}) must be {}, but is '{:.40}'{}", get_column_name(column),
                    layout_.field_indices[column] + 1, expected, get_field(column),
                    has_header_ ? "" : "; columns in another order require a header"));
  };

  const std::int64_t label = parse_integer(get_field(0)).value_or(-1);
  if (label != 0 && label != 1) reject_field(0, "0 or 1");
  Impression impression;
  impression.is_clicked = label == 1;
  for (int column = kFirstIntegerColumn; column < kColumnCount; ++column) {
    const std::string_view text = get_field(column);
    if (is_missing(text)) continue;
    if (column < kFirstCategoryColumn) {
      const auto integer = parse_integer(text);
      if (!integer) reject_field(column, "an integer in plain digits");
      impression.integers[column - kFirstIntegerColumn] = integer;
    } else {
      const auto category = parse_number<std::uint32_t>(text, 16);
      if (!category) reject_field(column, "up to 8 hexadecimal digits");
      impression.categories[column - kFirstCategoryColumn] = category;
    }
  }
  return impression;
}

Impression CriteoDataset::read_impression(std::int64_t row_index) {
  if (row_index < next_row_index_) rewind();
  for (; next_row_index_ <= row_index; ++next_row_index_) {
    if (!reader_.read_record())
      reader_.throw_line_error("the file was truncated after it was validated");
  }
  return parse_impression();
}

void CriteoDataset::rewind() {
  reader_.rewind();
  if (has_header_) reader_.read_record();
  next_row_index_ = 0;
}

void write_criteo_dataset(ClickDataset& dataset, const std::string& path) {
  if (std::filesystem::exists(path)) throw std::runtime_error(path + " already exists");
  std::ofstream stream(path);
  for (std::int64_t row_index = 0; row_index < dataset.get_row_count() && stream; ++row_index) {
    const Impression impression = dataset.read_impression(row_index);
    stream << (impression.is_clicked ? '1' : '0');
    for (const auto& integer : impression.integers)
      stream << '\t' << (integer ? std::to_string(*integer) : "");
    for (const auto& category : impression.categories)
      stream << '\t' << (category ? fmt::format("{:08x}", *category) : "");
    stream << '\n';
  }
  if (!stream.flush()) throw std::runtime_error("cannot write " + path);
}

}  // namespace ctr
