#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <unordered_map>

#include "worker/api/process_check.h"
#include "worker/checkpoint/checkpointer.h"
#include "worker/training/lookup_executor.h"
#include "worker/training/step_executor.h"

namespace gradshard::detail {

/// Owns the parts behind a worker's `Cluster` and `Table`s. They are used within `begin_call`.
class Worker {
 public:
  explicit Worker(std::shared_ptr<Node> shared_node);

  /// Throws in a forked child, if the cluster has failed or is closed, or if a call with a dropped
  /// ticket has failed.
  StreamScope begin_call(Stream stream);
  /// In a session, it also finds the tables that other clients have created.
  std::optional<int> find_table(std::string_view name);
  /// Finishes the calls that were started, and throws the first error that no call has thrown.
  void finish_all_calls();
  /// Finishes the calls that were started, logs the errors that no call has thrown, and leaves the
  /// cluster.
  void close(bool is_unwinding);

  std::shared_ptr<Node> node;
  int owner_process_id = get_process_id();
  Catalog catalog;
  /// The last argument of `Table::set_learning_rate`, by table index.
  std::unordered_map<int, double> configured_learning_rates;
  RequestQueue queue;
  GpuStepMonitor gpu_steps;
  Planner planner;
  StepBuffer step_buffer;
  TrainingContext training;
  LookupExecutor lookups;
  StepExecutor steps;
  Collective collective;
  Checkpointer checkpointer;

 private:
  /// Waits for the GPU, and throws an error that it has found and no call has thrown.
  void finish_gpu_work();
};

}  // namespace gradshard::detail
