#include "progress_reporter.h"

#include <fmt/core.h>

#include <algorithm>

namespace word2vec {

ProgressReporter::ProgressReporter(int epoch_count, std::int64_t steps_per_epoch,
                                   std::int64_t words_per_epoch)
    : epoch_count_(epoch_count),
      steps_per_epoch_(steps_per_epoch),
      words_per_step_(static_cast<double>(words_per_epoch) / static_cast<double>(steps_per_epoch)) {
}

void ProgressReporter::record_step(std::int64_t step, const Loss& loss) {
  ++step_count_;
  loss_.sum += loss.sum;
  loss_.pair_count += loss.pair_count;
  const std::int64_t completed_step_count = step % steps_per_epoch_ + 1;
  const double elapsed_seconds = std::chrono::duration<double>(Clock::now() - start_time_).count();
  if (elapsed_seconds < 1 && completed_step_count < steps_per_epoch_) return;

  fmt::print(stderr, "epoch {}/{} {:3}%  loss {:.3f}  {:.2f}M words/s\n",
             step / steps_per_epoch_ + 1, epoch_count_,
             100 * completed_step_count / steps_per_epoch_,
             loss_.sum / static_cast<double>(std::max<std::int64_t>(loss_.pair_count, 1)),
             static_cast<double>(step_count_) * words_per_step_ / elapsed_seconds / 1e6);
  start_time_ = Clock::now();
  step_count_ = 0;
  if (completed_step_count == steps_per_epoch_) loss_ = {};
}

}  // namespace word2vec
