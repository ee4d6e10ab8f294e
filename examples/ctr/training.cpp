#include "training.h"

#include <fmt/core.h>

#include <stdexcept>

#include "batch.h"
#include "metrics.h"

namespace ctr {
namespace {

constexpr std::int64_t kStepsPerReport = 10'000;
constexpr std::int64_t kTestBatchSize = 4096;

/// Reads this worker's slice of a step's rows. A worker with an empty slice must still step.
Batch read_worker_batch(const gs::Cluster& cluster, ClickDataset& dataset, std::int64_t first_row,
                        std::int64_t row_count) {
  const auto get_first_row = [&](int worker_index) {
    return first_row + row_count * worker_index / cluster.workers();
  };
  return read_batch(dataset, get_first_row(cluster.rank()), get_first_row(cluster.rank() + 1));
}

}  // namespace

void train_model(gs::Cluster& cluster, FactorizationMachine& model, ClickDataset& dataset,
                 const TrainingOptions& options) {
  const bool is_root = cluster.rank() == 0;
  const std::int64_t steps_per_epoch =
      (dataset.get_row_count() + options.batch_size - 1) / options.batch_size;
  const std::int64_t step_count = options.epoch_count * steps_per_epoch;
  const std::int64_t first_step = cluster.steps();
  if (first_step > step_count) {
    throw std::runtime_error(
        fmt::format("cannot resume the job: it has completed {} steps, but this run has only {}; "
                    "use another --job",
                    first_step, step_count));
  }

  LogLoss loss;
  for (std::int64_t step = first_step; step < step_count; ++step) {
    const std::int64_t step_in_epoch = step % steps_per_epoch;
    const Batch batch =
        read_worker_batch(cluster, dataset, step_in_epoch * options.batch_size, options.batch_size);
    loss.add_batch(model.train_step(batch), batch.is_clicked);

    const std::int64_t completed_step_count = step_in_epoch + 1;
    if (is_root && loss.get_row_count() > 0 &&
        (completed_step_count == steps_per_epoch || completed_step_count % kStepsPerReport == 0)) {
      fmt::print(stderr, "epoch {}/{} {:3}%  training loss {:.4f}\n", step / steps_per_epoch + 1,
                 options.epoch_count, 100 * completed_step_count / steps_per_epoch,
                 loss.compute_value());
      loss = {};
    }
  }
}

void evaluate_model(const gs::Cluster& cluster, FactorizationMachine& model,
                    ClickDataset& dataset) {
  // AUC requires all logits on one worker, so the others join each lookup with an empty batch.
  const bool is_root = cluster.rank() == 0;
  LogLoss loss;
  Auc auc;
  for (std::int64_t row = 0; row < dataset.get_row_count(); row += kTestBatchSize) {
    const Batch batch = is_root ? read_batch(dataset, row, row + kTestBatchSize) : Batch{};
    const std::vector<float> logits = model.predict_logits(batch);
    loss.add_batch(logits, batch.is_clicked);
    auc.add_batch(logits, batch.is_clicked);
  }
  if (is_root)
    fmt::print("log loss {:.6f}  AUC {:.6f}\n", loss.compute_value(), auc.compute_value());
}

}  // namespace ctr
