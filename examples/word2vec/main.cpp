// Trains skip-gram with negative sampling, in one process, under mpirun or on a service.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <iostream>
#include <stdexcept>
#include <string>
#include <utility>

#include "../launcher.h"
#include "batch_generator.h"
#include "checkpoint_manager.h"
#include "corpus.h"
#include "progress_reporter.h"
#include "trainer.h"
#include "word_vectors.h"

namespace word2vec {
namespace {

struct Options {
  std::string corpus_path;
  std::string output_path;
  int epoch_count = 3;
  std::int64_t min_count = 5;
  std::string device = "cpu";
  ModelOptions model;
  CheckpointOptions checkpoints;
  examples::Launcher launcher{.client = {.job = "word2vec"}};
};

void add_options(CLI::App& app, Options& options) {
  app.option_defaults()->always_capture_default()->take_last();
  app.add_option("--corpus", options.corpus_path, "UTF-8 text, plain or compressed")->required();
  app.add_option("--output", options.output_path, "Output file, in word2vec's text format")
      ->required();
  app.add_option("--dim", options.model.dim, "Vector dimension")->check(CLI::Range(1, 4096));
  app.add_option("--epochs", options.epoch_count, "Passes over the corpus")
      ->check(CLI::Range(1, 100'000));
  options.launcher.add_server_option(app);
  app.add_option("--seed", options.model.seed,
                 "The same seed and worker count give an identical file");
  app.add_option("--min-count", options.min_count, "Drop words with fewer occurrences")
      ->check(CLI::Range(1, INT32_MAX));
  app.add_option("--device", options.device, "Device for the computation and the tables")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  auto* checkpoint_option =
      app.add_option("--checkpoint", options.checkpoints.directory,
                     "Directory to resume from and to save in, periodically and on SIGUSR1");
  app.add_option("--checkpoint-every", options.checkpoints.interval_seconds,
                 "Seconds between saves")
      ->check(CLI::NonNegativeNumber)
      ->needs(checkpoint_option);
  options.launcher.add_service_options(app)->excludes(checkpoint_option);
}

void check_output_path(const Options& options) {
  std::error_code ignored_error;
  if (std::filesystem::equivalent(options.corpus_path, options.output_path, ignored_error))
    throw std::runtime_error("--output would overwrite the corpus");
  check_writable(options.output_path);
}

examples::JobDescription describe_job(const Corpus& corpus, const Options& options) {
  return {.model_name = "word2vec",
          .model = fmt::format("{}, --dim {} --seed {}", describe_vocabulary(corpus),
                               options.model.dim, options.model.seed),
          .data = describe_text(corpus)};
}

void run_worker(gs::Cluster& cluster, const Corpus& corpus, const Options& options) {
  const bool is_root = cluster.rank() == 0;
  if (is_root) {
    fmt::print(stderr, "{} words, {} distinct; workers: {}, shards: {}, device: {}\n",
               corpus.text.size(), corpus.words.size(), cluster.workers(), cluster.shards(),
               options.device);
    if (corpus.invalid_word_count > 0)
      fmt::print(stderr, "words skipped as invalid UTF-8: {}\n", corpus.invalid_word_count);
  }

  BatchGenerator generator(corpus, options.model.seed, cluster.rank(), cluster.workers());
  Trainer trainer(cluster, std::ssize(corpus.words), generator.get_max_word_count(), options.model);
  options.launcher.start_job(cluster, describe_job(corpus, options));
  CheckpointManager checkpoints(cluster, options.checkpoints, corpus, options.model.seed);
  const std::int64_t step_count = options.epoch_count * generator.get_steps_per_epoch();
  const bool uses_service = !options.launcher.addresses.empty();
  const std::int64_t first_step =
      uses_service ? cluster.steps() : checkpoints.load_newest_checkpoint();
  if (first_step > step_count) {
    throw std::runtime_error(fmt::format(
        "cannot resume after step {}: the model was trained for more epochs than --epochs={}",
        first_step, options.epoch_count));
  }

  ProgressReporter progress(options.epoch_count, generator.get_steps_per_epoch(),
                            std::ssize(corpus.text));
  Batch batch;
  for (std::int64_t step = first_step; step < step_count; ++step) {
    generator.generate_batch(step, batch);
    if (trainer.train_step(batch, checkpoints.is_save_due())) checkpoints.save_checkpoint(step + 1);
    if (is_root) progress.record_step(step, trainer.estimate_loss(batch));
  }
  checkpoints.save_checkpoint(step_count);

  const WordVectors vectors{corpus.words, trainer.gather_vectors()};
  if (!is_root) return;
  write_vectors(vectors, options.output_path);
  print_nearest_neighbors(vectors);
}

}  // namespace
}  // namespace word2vec

int main(int argc, char** argv) try {
  namespace gs = gradshard;
  word2vec::install_save_signal_handler();
  word2vec::Options options;
  CLI::App app("Trains word vectors on gradshard, in one process, under mpirun or on a service.");
  add_options(app, options);
  CLI11_PARSE(app, argc, argv);
  if (options.device == "cuda") {
    // Assigns a host's GPUs to its ranks round-robin.
    const int gpu_count = std::max(1, gs::cuda_device_count());
    gs::set_cuda_device(gs::MpiEnvironment::rank_on_host() % gpu_count);
    options.model.device = gs::Device::cuda();
  }

  options.launcher.run_job(app, argc, argv, [&](int worker_index) {
    if (worker_index == 0) check_output_path(options);
    word2vec::Corpus corpus = word2vec::read_corpus(options.corpus_path, options.min_count);
    options.launcher.check_job(describe_job(corpus, options));
    return [&, corpus = std::move(corpus)](gs::Cluster& cluster) {
      run_worker(cluster, corpus, options);
    };
  });
} catch (const std::exception& error) {
  std::cerr << "word2vec: " << error.what() << '\n';
  return 1;
}
