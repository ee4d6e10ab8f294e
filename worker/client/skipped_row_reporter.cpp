#include "worker/client/skipped_row_reporter.h"

#include <fmt/format.h>

#include "comm/log.h"

namespace gradshard::detail {

void SkippedRowReporter::add_rows(std::int64_t row_count, std::int64_t step_count) {
  constexpr std::int64_t kGrowthFactor = 10;
  row_count_ += row_count;
  if (row_count_ >= kGrowthFactor * reported_row_count_) flush_warning(step_count);
}

void SkippedRowReporter::flush_warning(std::int64_t step_count) {
  if (row_count_ == reported_row_count_) return;
  reported_row_count_ = row_count_;
  log_warning(fmt::format(
      "skipped {} non-finite row update(s) up to step {}: the weights or optimizer state would "
      "have been NaN or infinite. Check the gradients and the learning rate",
      row_count_, step_count));
}

}  // namespace gradshard::detail
