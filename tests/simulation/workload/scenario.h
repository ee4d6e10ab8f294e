#pragma once

#include <gradshard/consistency.h>
#include <gradshard/table_options.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "tests/simulation/environment/random.h"

namespace gradshard::simulation {

inline constexpr int kMaxWorkerCount = 3;
/// Without `sync`, worker `i` changes only column `i`, so a column shows one worker's progress.
inline constexpr int kColumnCount = kMaxWorkerCount;
inline constexpr int kDenseTable = 0;
inline constexpr int kHashedTable = 1;
inline constexpr int kTableCount = 2;
inline constexpr std::int64_t kHashedMemoryLimit = 1024;
inline constexpr std::int64_t kMaxRequestBytes = 16 << 10;

struct Rows {
  std::vector<std::int64_t> ids;
  std::vector<float> values;
};
using RowsByTable = std::array<Rows, kTableCount>;

enum class OperationType : std::uint8_t { step, barrier, assign, save, load };

/// A call that the service must reject.
enum class InvalidCall : std::uint8_t { none, table_full, oversized_request, mismatched_call };

struct Operation {
  OperationType type = OperationType::step;
  /// By worker: the gradients of a step, or the weights of an assign.
  std::array<RowsByTable, kMaxWorkerCount> rows = {};

  // For a step.
  bool is_pipelined = false;  ///< The next step starts before this one is waited for.
  InvalidCall invalid_call = InvalidCall::none;  ///< Made once, before the step.
  int invalid_call_worker = 0;

  // For an assign.
  int table_index = 0;

  // For a save or a load.
  std::string checkpoint_name = {};
  bool is_series = false;
  int save_index = 0;  ///< Of the operation whose checkpoint a load restores.
};

/// A program that all workers run. Position `p` is the point after its first `p` operations.
struct Job {
  std::string name = {};  ///< If it is empty, no worker is restarted.
  int worker_count = 1;
  Consistency consistency = Consistency::sync;
  int staleness = 0;
  std::vector<Operation> operations = {};
  /// By worker. Without `sync`, a worker may leave before the last steps.
  std::vector<int> end_positions = {};
  /// `Cluster::steps()` at each position.
  std::vector<std::int64_t> step_counts = {0};
  /// All workers are killed, and not restarted, soon after one has started this operation.
  std::optional<int> abandonment_index = {};
  bool has_reader = false;

  bool is_sync() const { return consistency == Consistency::sync; }
};

struct Scenario {
  int shard_count = 1;
  std::int64_t min_log_bytes = 0;
  bool syncs_log = true;        ///< Otherwise there are no power failures.
  bool has_full_disks = false;  ///< Then any operation may be rejected.
  std::array<TableOptions, kTableCount> tables = {};
  /// By table: all ids that valid calls use.
  std::array<std::vector<std::int64_t>, kTableCount> ids = {};
  /// Each replaces the one before.
  std::vector<Job> jobs = {};
};

Scenario generate_scenario(Random& random);

}  // namespace gradshard::simulation
