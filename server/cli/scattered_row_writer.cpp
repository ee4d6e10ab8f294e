#include "server/cli/scattered_row_writer.h"

#include <algorithm>

namespace gradshard::detail::cli {
namespace {

constexpr std::int64_t kFloatsPerWindow = 4 << 20;
constexpr std::int64_t kFloatsPerWrite = 16 << 10;

}  // namespace

ScatteredRowWriter::ScatteredRowWriter(const File& file, std::int64_t offset,
                                       std::int64_t row_count, std::int64_t column_count)
    : file_(file),
      offset_(offset),
      column_count_(column_count),
      rows_per_window_(std::max<std::int64_t>(1, kFloatsPerWindow / column_count)),
      target_indices_(row_count) {
  for (std::int64_t first_row = 0; first_row < row_count; first_row += rows_per_window_)
    windows_.push_back({first_row});
}

float* ScatteredRowWriter::add_row(std::int64_t row_index) {
  Window& window = windows_[row_index / rows_per_window_];
  if (std::ssize(window.buffer) >= kFloatsPerWrite) flush_window(window);
  const std::int64_t buffered_count = std::ssize(window.buffer);
  target_indices_[window.next_row + buffered_count / column_count_] =
      static_cast<std::uint32_t>(row_index % rows_per_window_);
  window.buffer.resize(buffered_count + column_count_);
  return &window.buffer[buffered_count];
}

void ScatteredRowWriter::flush_window(Window& window) {
  file_.write(get_row_offset(window.next_row), window.buffer.data(), 4 * std::ssize(window.buffer));
  window.next_row += std::ssize(window.buffer) / column_count_;
  window.buffer.clear();
}

void ScatteredRowWriter::finish_writing() {
  std::vector<float> unsorted_rows;
  std::vector<float> sorted_rows;
  for (std::int64_t first_row = 0; Window& window : windows_) {
    flush_window(window);
    const std::int64_t row_count = window.next_row - first_row;
    const std::int64_t byte_count = 4 * row_count * column_count_;
    unsorted_rows.resize(row_count * column_count_);
    sorted_rows.resize(row_count * column_count_);
    file_.read(get_row_offset(first_row), unsorted_rows.data(), byte_count);
    for (std::int64_t i = 0; i < row_count; ++i)
      std::copy_n(&unsorted_rows[i * column_count_], column_count_,
                  &sorted_rows[target_indices_[first_row + i] * column_count_]);
    file_.write(get_row_offset(first_row), sorted_rows.data(), byte_count);
    file_.start_writeback(get_row_offset(first_row), byte_count, 0);
    first_row = window.next_row;
  }
}

}  // namespace gradshard::detail::cli
