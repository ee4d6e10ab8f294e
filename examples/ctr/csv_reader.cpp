#include "csv_reader.h"

#include <algorithm>
#include <filesystem>
#include <stdexcept>

namespace ctr {
namespace {

constexpr std::size_t kMaxLineBytes = 1 << 16;
constexpr std::string_view kDelimiters = "\t,;";

/// Spreadsheets write a blank row as its delimiters.
bool is_blank(std::string_view line) {
  return line.find_first_not_of("\t,; \"") == std::string_view::npos;
}

char detect_delimiter(std::string_view line) {
  return std::ranges::max(kDelimiters, {},
                          [&](char delimiter) { return std::ranges::count(line, delimiter); });
}

void append_field(void* text, std::size_t size, void* fields) {
  static_cast<std::vector<std::string>*>(fields)->emplace_back(
      std::string_view(static_cast<const char*>(text), size));
}

input::LineReader open_regular_file(const std::string& path) {
  if (std::filesystem::exists(path) && !std::filesystem::is_regular_file(path))
    throw std::runtime_error(path + " must be a regular file, because it is read more than once");
  return {path, kMaxLineBytes};
}

}  // namespace

CsvReader::CsvReader(const std::string& path) : lines_(open_regular_file(path)) {
  csv_init(&parser_, CSV_STRICT | CSV_STRICT_FINI);
  if (read_record()) csv_set_delim(&parser_, detect_delimiter(line_));
  rewind();
}

bool CsvReader::read_record() {
  while (const auto line = lines_.read_line()) {
    line_ = *line;
    if (!is_blank(line_)) return true;
  }
  return false;
}

const std::vector<std::string>& CsvReader::parse_fields() {
  fields_.clear();
  if (csv_parse(&parser_, line_.data(), line_.size(), append_field, nullptr, &fields_) <
          line_.size() ||
      csv_fini(&parser_, append_field, nullptr, &fields_) != 0) {
    throw_line_error("misplaced or unterminated quote");
  }
  return fields_;
}

}  // namespace ctr
