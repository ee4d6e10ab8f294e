#include "input/line_reader.h"

#include <fmt/format.h>

#include <cstring>
#include <stdexcept>

namespace input {

std::optional<std::string_view> LineReader::read_line() {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  ++line_number_;
  for (std::size_t min_bytes = 2;;) {
    const std::string_view bytes = file_.peek_bytes(min_bytes);
    if (bytes.empty()) return std::nullopt;
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): a NUL follows `bytes`.
    std::string_view line = bytes.substr(0, std::strcspn(bytes.data(), "\r\n"));
    const std::string_view line_end = bytes.substr(line.size(), 2);
    if (line_end.starts_with('\0'))
      throw_line_error("not UTF-8 text; the file may be binary or UTF-16");
    if (line.size() >= max_line_bytes_)
      throw_line_error(fmt::format("the line must be shorter than {} bytes", max_line_bytes_));
    const bool is_end_of_file = bytes.size() < min_bytes;
    if (line_end.size() < 2 && !is_end_of_file) {
      min_bytes = 2 * bytes.size();
      continue;
    }
    file_.consume_bytes(line.size() + (line_end == "\r\n" ? 2 : line_end.substr(0, 1).size()));
    // Concatenated files have byte order marks after the first line too.
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    return line;
  }
}

void LineReader::throw_line_error(std::string_view message) const {
  throw std::runtime_error(fmt::format("{}, line {}: {}", file_.get_path(), line_number_, message));
}

}  // namespace input
