#pragma once

#include <cstdint>

namespace gradshard::detail {

/// Warns about the rows that a worker's steps have skipped: at the first, and then whenever their
/// count has grown tenfold.
class SkippedRowReporter {
 public:
  /// `step_count` is for the message.
  void add_rows(std::int64_t row_count, std::int64_t step_count);
  /// Warns about the rows that no warning has included yet.
  void flush_warning(std::int64_t step_count);

 private:
  std::int64_t row_count_ = 0;
  std::int64_t reported_row_count_ = 0;
};

}  // namespace gradshard::detail
