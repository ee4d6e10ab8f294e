// Predicts clicks with a factorization machine, in one process, under mpirun or on a service.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <filesystem>
#include <iostream>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "../launcher.h"
#include "criteo_dataset.h"
#include "factorization_machine.h"
#include "synthetic_dataset.h"
#include "training.h"

namespace ctr {
namespace {

struct Options {
  std::string train_path;
  std::string test_path;
  bool is_synthetic = false;
  std::int64_t synthetic_row_count = 100'000;
  std::string output_directory;
  ModelOptions model;
  TrainingOptions training;
  examples::Launcher launcher{.client = {.job = "ctr"}};
};

void add_options(CLI::App& app, Options& options) {
  app.option_defaults()->always_capture_default()->take_last();
  auto* train = app.add_option("--train", options.train_path, "Training set in Criteo's format");
  auto* test = app.add_option("--test", options.test_path, "Test set for the log loss and AUC");
  auto* synthetic =
      app.add_flag("--synthetic", options.is_synthetic, "Generate both sets, with a known signal")
          ->excludes(train, test);
  app.add_option("--rows", options.synthetic_row_count,
                 "Synthetic training rows; the test set has a quarter as many")
      ->check(CLI::Range(100, INT32_MAX))
      ->needs(synthetic);
  app.add_option("--write", options.output_directory,
                 "Write train.tsv and test.tsv to this directory and exit")
      ->needs(synthetic);
  app.add_option("--dim", options.model.dim, "Factors per key; 0 selects logistic regression")
      ->check(CLI::Range(0, 1024));
  app.add_option("--epochs", options.training.epoch_count, "Passes over the training set")
      ->check(CLI::Range(0, 100'000));
  app.add_option("--batch", options.training.batch_size, "Rows per step, across all workers")
      ->check(CLI::Range(1, 1 << 20));
  app.add_option("--lr", options.model.learning_rate, "Adagrad's learning rate")
      ->check(CLI::Range(0.0, 10.0));
  app.add_option("--admit-after", options.model.admit_after,
                 "Allocate a key's rows after it has occurred in this many steps")
      ->check(CLI::Range(1, INT32_MAX));
  app.add_option("--seed", options.model.seed,
                 "The same seed and worker count give identical metrics");
  options.launcher.add_server_option(app);
  options.launcher.add_service_options(app);
  app.callback([&options] {
    if (!options.is_synthetic && (options.train_path.empty() || options.test_path.empty()))
      throw CLI::RequiredError("--train with --test, or --synthetic,");
  });
}

struct Datasets {
  std::unique_ptr<ClickDataset> train;
  std::unique_ptr<ClickDataset> test;
};

/// Validates the files. Call it before creating tables, so that invalid input changes nothing.
Datasets open_datasets(const Options& options) {
  if (options.is_synthetic) {
    const std::int64_t row_count = options.synthetic_row_count;
    return {std::make_unique<SyntheticDataset>(0, row_count),
            std::make_unique<SyntheticDataset>(row_count, row_count / 4)};
  }
  auto test = std::make_unique<CriteoDataset>(options.test_path);
  if (test->get_click_count() == 0 || test->get_click_count() == test->get_row_count()) {
    throw std::runtime_error(
        fmt::format("every row of {} has the label {}, but AUC requires both labels",
                    options.test_path, test->get_click_count() == 0 ? 0 : 1));
  }
  return {std::make_unique<CriteoDataset>(options.train_path), std::move(test)};
}

void write_datasets(const Datasets& datasets, const std::filesystem::path& directory) {
  std::filesystem::create_directories(directory);
  write_criteo_dataset(*datasets.train, directory / "train.tsv");
  write_criteo_dataset(*datasets.test, directory / "test.tsv");
}

examples::JobDescription describe_job(const Datasets& datasets, const Options& options) {
  const ModelOptions& model = options.model;
  return {.model_name = "ctr",
          .model = fmt::format("--dim {} --lr {} --admit-after {} --seed {}", model.dim,
                               model.learning_rate, model.admit_after, model.seed),
          .data = fmt::format("{}, --batch {}", datasets.train->describe_rows(),
                              options.training.batch_size)};
}

void run_worker(gs::Cluster& cluster, const Datasets& datasets, const Options& options) {
  if (cluster.rank() == 0) {
    fmt::print(stderr, "{} rows to train on, {} to test; workers: {}, shards: {}\n",
               datasets.train->get_row_count(), datasets.test->get_row_count(), cluster.workers(),
               cluster.shards());
  }
  FactorizationMachine model(cluster, options.model);
  options.launcher.start_job(cluster, describe_job(datasets, options));
  train_model(cluster, model, *datasets.train, options.training);
  evaluate_model(cluster, model, *datasets.test);
}

}  // namespace
}  // namespace ctr

int main(int argc, char** argv) try {
  ctr::Options options;
  CLI::App app("Predicts clicks on gradshard, in one process, under mpirun or on a service.");
  add_options(app, options);
  CLI11_PARSE(app, argc, argv);

  if (!options.output_directory.empty()) {
    write_datasets(open_datasets(options), options.output_directory);
    return 0;
  }
  options.launcher.run_job(app, argc, argv, [&](int /*worker_index*/) {
    ctr::Datasets datasets = open_datasets(options);
    options.launcher.check_job(describe_job(datasets, options));
    return [&, datasets = std::move(datasets)](gradshard::Cluster& cluster) {
      run_worker(cluster, datasets, options);
    };
  });
} catch (const std::exception& error) {
  std::cerr << fmt::format("ctr: {}\n", error.what());
  return 1;
}
