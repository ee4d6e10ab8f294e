#include "checkpoint_manager.h"

#include <fmt/core.h>

#include <atomic>
#include <csignal>
#include <stdexcept>

namespace word2vec {
namespace {

std::atomic<bool> is_save_requested = false;

}  // namespace

void install_save_signal_handler() {
  std::signal(SIGUSR1, [](int /*signal*/) { is_save_requested = true; });
}

CheckpointManager::CheckpointManager(gradshard::Cluster& cluster, CheckpointOptions options,
                                     const Corpus& corpus, std::uint64_t seed)
    : cluster_(cluster),
      options_(std::move(options)),
      // Checkpoints store this text as their blob. Never change its format.
      job_description_(fmt::format("{}, seed {}, workers: {}", describe_text(corpus), seed,
                                   cluster.workers())) {}

std::int64_t CheckpointManager::load_newest_checkpoint() {
  if (options_.directory.empty()) return 0;
  const auto loaded = cluster_.load_newest(options_.directory);
  if (!loaded) {
    save_checkpoint(0);  // Detects an unwritable directory before training.
    return 0;
  }
  if (std::filesystem::equivalent(loaded->folder, options_.directory)) {
    throw std::runtime_error(
        fmt::format("--checkpoint must be a series directory, but {} is a single checkpoint",
                    options_.directory));
  }
  const std::string saved_blob = loaded->blobs.empty() ? "no word2vec job" : loaded->blobs.front();
  if (saved_blob != job_description_) {
    throw std::runtime_error(
        fmt::format("checkpoint {} is from another job: expected '{}', got '{}'",
                    loaded->folder.string(), job_description_, saved_blob));
  }
  if (cluster_.rank() == 0)
    fmt::print(stderr, "resuming after step {} from {}\n", loaded->step, loaded->folder.string());
  return last_saved_step_ = loaded->step;
}

bool CheckpointManager::is_save_due() const {
  const std::chrono::duration<double> elapsed = Clock::now() - last_save_time_;
  return !options_.directory.empty() &&
         (is_save_requested || elapsed.count() >= options_.interval_seconds);
}

void CheckpointManager::save_checkpoint(std::int64_t step) {
  constexpr int kKeepCount = 2;
  if (options_.directory.empty() || step == last_saved_step_) return;
  is_save_requested = false;
  const auto directory =
      cluster_.save_next(options_.directory, kKeepCount, {.blob = job_description_});
  if (cluster_.rank() == 0) fmt::print(stderr, "saved step {} in {}\n", step, directory.string());
  last_saved_step_ = step;
  last_save_time_ = Clock::now();
}

}  // namespace word2vec
