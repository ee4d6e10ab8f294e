// Times the stages of a local step on the `nvidia` workload, against a copy of the minimum bytes
// that each must move. Calls the shard directly, so that planning can be excluded. Usage:
// bench_stages cpu|cuda [ROWS_PER_TABLE]

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "core/embedding/row_plan.h"
#include "server/engine/shard_engine.h"

namespace gradshard::detail {
namespace {

constexpr int kTableCount = 10;
constexpr std::int64_t kDim = 128;
constexpr std::int64_t kIdsPerTable = 104'857;
constexpr std::int64_t kIdCount = kTableCount * kIdsPerTable;
constexpr int kBatchCount = 4;

class StageBenchmark {
 public:
  StageBenchmark(Device device, std::int64_t row_count) : device_(device), row_count_(row_count) {
    std::mt19937_64 random(std::random_device{}());
    std::uniform_real_distribution<double> uniform;
    constexpr double kExponent = 1 - 1.05;
    const double upper_bound = std::pow(row_count + 1, kExponent);
    for (int batch = 0; batch < kBatchCount; ++batch) {
      std::vector<std::int64_t> ids(kIdCount);
      for (std::int64_t& id : ids) {
        const double draw = std::pow(1 + uniform(random) * (upper_bound - 1), 1 / kExponent);
        id = std::clamp<std::int64_t>(static_cast<std::int64_t>(draw) - 1, 0, row_count - 1);
      }
      batches_.push_back(Tensor(ids, {kTableCount, kIdsPerTable}).to(device));
      plans_.push_back(plan_batch(batch, RowCountMode::on_host));
    }
    for (const RowPlan& table : plans_[0]) distinct_count_ += table.rows.numel();
    rows_ = Tensor(std::vector<float>(kIdCount * kDim, 0.5), {kTableCount, kIdsPerTable, kDim})
                .to(device);
    const Tensor copy = Tensor::empty(rows_.shape(), DType::float32, device);
    row_seconds_ =
        measure_median_seconds([&](int) { context_.copy_tensor(rows_, copy); }) / (2 * kIdCount);
  }

  void run_stages() {
    fmt::print("\n| `nvidia` on {}, {} distinct rows, copying {:.0f} GB/s | ms | Floor | Ratio |\n",
               to_string(device_), distinct_count_, 4 * kDim / row_seconds_ / 1e9);
    fmt::print("|---|---|---|---|\n");
    for (const Optimizer& optimizer : {Optimizer(Sgd{}), Optimizer(Adam{})}) {
      ShardEngine shard(context_, {});
      for (int table = 0; table < kTableCount; ++table) {
        shard
            .create_table({.name = "table",
                           .rows = row_count_,
                           .dim = kDim,
                           .optimizer = optimizer,
                           .device = device_})
            .value();
      }
      const auto update_planned = [&](int batch) { update_rows(shard, plans_[batch]); };
      if (std::holds_alternative<Adam>(optimizer)) {
        report_stage("Merge + Adam, plan ready", kIdCount + 6 * distinct_count_, update_planned);
        continue;
      }
      report_stage("Lookup", kIdCount + distinct_count_,
                   [&](int batch) { lookup_batch(shard, batch); });
      report_stage("Merge + SGD, plan ready", kIdCount + 2 * distinct_count_, update_planned);
      report_stage("Whole SGD step, plan included", 2 * kIdCount + 3 * distinct_count_,
                   [&](int batch) {
                     lookup_batch(shard, batch);
                     update_rows(shard, plan_batch(batch, RowCountMode::on_device));
                   });
    }
  }

 private:
  PooledVector<RowPlan> plan_batch(int batch, RowCountMode counting) {
    auto inputs = context_.make_vector<PlanInput>();
    for (int table = 0; table < kTableCount; ++table)
      inputs.push_back({batches_[batch][table], row_count_});
    return make_plans(context_, inputs, device_, counting);
  }

  void lookup_batch(ShardEngine& shard, int batch) {
    auto lookups = context_.make_vector<TableLookup>();
    for (int table = 0; table < kTableCount; ++table) {
      lookups.push_back({table, batches_[batch][table], rows_[table]});
    }
    shard.read_rows(lookups);
  }

  void update_rows(ShardEngine& shard, const PooledVector<RowPlan>& plans) {
    UpdateBatch batch{context_.make_vector<TableUpdate>()};
    for (int table = 0; table < kTableCount; ++table) {
      const double learning_rate = shard.get_table(table).get_optimizer().get_learning_rate();
      batch.tables.push_back(
          {table, learning_rate, plans[table].rows, {rows_[table]}, &plans[table]});
    }
    const PreparedBatch prepared = shard.prepare_batch(std::move(batch)).value();
    shard.apply_batches({&prepared, 1});
  }

  /// Returns the time per batch.
  double measure_median_seconds(FunctionRef<void(int batch)> stage) {
    std::vector<std::chrono::duration<double>> times(7);
    for (auto& time : times) {
      const auto start = std::chrono::steady_clock::now();
      for (int batch = 0; batch < kBatchCount; ++batch) stage(batch);
      context_.synchronize();
      time = std::chrono::steady_clock::now() - start;
    }
    std::ranges::sort(times);
    return times[times.size() / 2].count() / kBatchCount;
  }

  void report_stage(const char* name, std::int64_t moved_row_count,
                    FunctionRef<void(int batch)> stage) {
    const double seconds = measure_median_seconds(stage);
    const double min_seconds = static_cast<double>(moved_row_count) * row_seconds_;
    fmt::print("| {} | {:.3f} | {:.3f} | {:.2f} |\n", name, seconds * 1e3, min_seconds * 1e3,
               seconds / min_seconds);
  }

  Workspace workspace_;
  Context& context_ = workspace_.context();
  StreamScope call_{context_, nullptr};
  Device device_;
  std::int64_t row_count_;
  std::vector<Tensor> batches_;
  std::vector<PooledVector<RowPlan>> plans_;
  Tensor rows_;
  std::int64_t distinct_count_ = 0;
  double row_seconds_ = 0;  // To read or to write one row.
};

}  // namespace
}  // namespace gradshard::detail

int main(int argc, char** argv) try {
  using gradshard::Device;
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const Device device = arguments.at(0) == "cuda" ? Device::cuda().resolved() : Device::cpu();
  gradshard::detail::StageBenchmark(device, argc > 2 ? std::stol(arguments[1]) : 1'677'721)
      .run_stages();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
