#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "input/input_file.h"

namespace input {

/// Splits UTF-8 text into lines, which can end with LF, CRLF or CR.
class LineReader {
 public:
  LineReader(std::string path, std::size_t max_line_bytes)
      : file_(std::move(path)), max_line_bytes_(max_line_bytes) {}

  /// Returns the line without a byte order mark and a line end, or nullopt at the end of the file.
  /// It is valid until the next read.
  std::optional<std::string_view> read_line();
  /// Returns the file, positioned after the last line.
  InputFile& get_file() { return file_; }
  /// Reopens the file.
  void rewind_file() { *this = LineReader(file_.get_path(), max_line_bytes_); }
  /// Throws an error that names the file and the last line.
  [[noreturn]] void throw_line_error(std::string_view message) const;

 private:
  InputFile file_;
  std::size_t max_line_bytes_;
  std::int64_t line_number_ = 0;
};

}  // namespace input
