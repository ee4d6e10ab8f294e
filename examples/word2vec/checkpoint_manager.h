#pragma once

#include <gradshard/gradshard.h>

#include <chrono>
#include <cstdint>
#include <string>

#include "corpus.h"

namespace word2vec {

struct CheckpointOptions {
  std::string directory;  ///< Empty disables checkpoints.
  double interval_seconds = 300;
};

/// Makes SIGUSR1 request a checkpoint. Call it first on every rank: mpirun signals all ranks.
void install_save_signal_handler();

/// Maintains a checkpoint series. The step determines the batch, so no data offset is stored.
class CheckpointManager {
 public:
  CheckpointManager(gradshard::Cluster& cluster, CheckpointOptions options, const Corpus& corpus,
                    std::uint64_t seed);

  /// Collective. Loads the newest checkpoint, if any, and returns the next step.
  std::int64_t load_newest_checkpoint();
  /// Local to this worker: clocks and signals differ, so the workers must combine their results.
  bool is_save_due() const;
  /// Collective. Does nothing if the newest checkpoint is already at `step`.
  void save_checkpoint(std::int64_t step);

 private:
  using Clock = std::chrono::steady_clock;

  gradshard::Cluster& cluster_;
  CheckpointOptions options_;
  std::string job_description_;  // Must match the checkpoint's blob to resume.
  std::int64_t last_saved_step_ = -1;
  Clock::time_point last_save_time_ = Clock::now();
};

}  // namespace word2vec
