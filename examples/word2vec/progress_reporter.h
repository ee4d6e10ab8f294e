#pragma once

#include <chrono>
#include <cstdint>

#include "trainer.h"

namespace word2vec {

/// Prints progress to standard error, once per second and at the end of each epoch.
class ProgressReporter {
 public:
  ProgressReporter(int epoch_count, std::int64_t steps_per_epoch, std::int64_t words_per_epoch);

  /// `step` starts at 0 and continues across epochs.
  void record_step(std::int64_t step, const Loss& loss);

 private:
  using Clock = std::chrono::steady_clock;

  int epoch_count_;
  std::int64_t steps_per_epoch_;
  double words_per_step_;

  // Since the last report.
  Clock::time_point start_time_ = Clock::now();
  std::int64_t step_count_ = 0;

  Loss loss_;  // Since the start of the epoch.
};

}  // namespace word2vec
