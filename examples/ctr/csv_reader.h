#pragma once

#include <csv.h>

#include <string>
#include <string_view>
#include <vector>

#include "input/line_reader.h"

namespace ctr {

/// Reads a file with one record per line, delimited by tabs, commas or semicolons. Skipping a
/// record is cheap, because only `parse_fields` parses it.
class CsvReader {
 public:
  explicit CsvReader(const std::string& path);
  CsvReader(const CsvReader&) = delete;
  CsvReader& operator=(const CsvReader&) = delete;
  ~CsvReader() { csv_free(&parser_); }

  /// Advances to the next non-blank line. Returns false at the end of the file.
  bool read_record();
  /// Seeks to the start of the file.
  void rewind() { lines_.rewind_file(); }
  /// Returns the fields without quotes or surrounding spaces. Valid until the next call.
  const std::vector<std::string>& parse_fields();
  /// Throws an error that names the file and the line.
  [[noreturn]] void throw_line_error(std::string_view message) const {
    lines_.throw_line_error(message);
  }

 private:
  input::LineReader lines_;
  csv_parser parser_{};
  std::string_view line_;
  std::vector<std::string> fields_;
};

}  // namespace ctr
