#pragma once

#include <gradshard/table_options.h>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace gradshard::detail::cli {

/// For example, "1.5 GB".
std::string format_byte_count(double bytes);
/// For example, "64" or "64 bfloat16".
std::string format_dim(const TableOptions& table);
/// Prevents untrusted text from sending escape sequences to the terminal.
std::string escape_control_characters(std::string_view text);

using TextTable = std::vector<std::vector<std::string>>;
/// The first column is left-aligned, and the others are right-aligned.
void print_table(const TextTable& rows);

/// Draws on standard error if that is a terminal. The destructor erases the bar.
class ProgressBar {
 public:
  ProgressBar(std::string label, std::int64_t total_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void add_bytes(std::int64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  double total_bytes_;
  double processed_bytes_ = 0;
  bool is_visible_;
  Clock::time_point start_time_ = Clock::now();
  Clock::time_point last_draw_time_;
};

}  // namespace gradshard::detail::cli
