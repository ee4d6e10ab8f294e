#include "server/cli/terminal.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>

namespace gradshard::detail::cli {

std::string format_byte_count(double bytes) {
  if (bytes < 1000) return fmt::format("{:.0f} B", bytes);
  constexpr std::array kUnits{"kB", "MB", "GB", "TB", "PB"};
  std::size_t unit_index = 0;
  for (bytes /= 1000; bytes >= 1000 && unit_index + 1 < kUnits.size(); ++unit_index) bytes /= 1000;
  return fmt::format("{:.1f} {}", bytes, kUnits[unit_index]);
}

std::string format_dim(const TableOptions& table) {
  if (table.dtype == DType::float32) return std::to_string(table.dim);
  return fmt::format("{} {}", table.dim, to_string(table.dtype));
}

std::string escape_control_characters(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    escaped += byte < ' ' || byte == 0x7f ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return escaped;
}

void print_table(const TextTable& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const auto& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : rows) {
    fmt::print("{:<{}}", row[0], widths[0]);
    for (std::size_t i = 1; i < row.size(); ++i) fmt::print("  {:>{}}", row[i], widths[i]);
    fmt::print("\n");
  }
}

ProgressBar::ProgressBar(std::string label, std::int64_t total_bytes)
    : label_(std::move(label)),
      total_bytes_(std::max(1.0, static_cast<double>(total_bytes))),
      is_visible_(isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (is_visible_) std::fputs("\r\033[K", stderr);
}

void ProgressBar::add_bytes(std::int64_t bytes) {
  constexpr int kWidth = 30;
  processed_bytes_ += static_cast<double>(bytes);
  const Clock::time_point now = Clock::now();
  if (!is_visible_ || now - last_draw_time_ < std::chrono::milliseconds(100)) return;
  last_draw_time_ = now;
  const double fraction = std::min(1.0, processed_bytes_ / total_bytes_);
  const double elapsed_seconds = std::chrono::duration<double>(now - start_time_).count();
  fmt::print(stderr, "\r{} [{:<{}}] {:3.0f}% of {}, {}/s\033[K", label_,
             std::string(static_cast<int>(fraction * kWidth), '#'), kWidth, 100 * fraction,
             format_byte_count(total_bytes_),
             format_byte_count(processed_bytes_ / elapsed_seconds));
}

}  // namespace gradshard::detail::cli
