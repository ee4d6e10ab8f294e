#pragma once

#include <cstdint>
#include <vector>

#include "core/io/file.h"

namespace gradshard::detail::cli {

/// Writes a matrix whose rows arrive in any order, with large writes and little memory. Each row is
/// appended to its window of the matrix, and `finish_writing` sorts each window.
class ScatteredRowWriter {
 public:
  ScatteredRowWriter(const File& file, std::int64_t offset, std::int64_t row_count,
                     std::int64_t column_count);

  /// Returns the row's buffer, which is valid until the next call. Add every row exactly once.
  float* add_row(std::int64_t row_index);
  void finish_writing();

 private:
  struct Window {
    std::int64_t next_row = 0;  ///< The file row at which `buffer` will be written.
    std::vector<float> buffer = {};
  };

  void flush_window(Window& window);
  std::int64_t get_row_offset(std::int64_t row_index) const {
    return offset_ + 4 * row_index * column_count_;
  }

  const File& file_;
  std::int64_t offset_;
  std::int64_t column_count_;
  std::int64_t rows_per_window_;
  std::vector<Window> windows_;
  std::vector<std::uint32_t> target_indices_;  // Of each appended row, within its window.
};

}  // namespace gradshard::detail::cli
