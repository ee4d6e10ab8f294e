#pragma once

#include <deque>
#include <memory>
#include <span>

#include "server/engine/capacity_tracker.h"
#include "server/engine/update_batch.h"

namespace gradshard::detail {

struct ShardEngineOptions {
  int shard_index = 0;
  int shard_count = 1;
  std::shared_ptr<MemoryBudget> budget = {};  ///< By default, the process's.
  /// Whether the budget also counts dense tables that start as zeros. Their rows take no memory
  /// until they are written, so without this they may be larger than the budget.
  bool charges_untouched_rows = false;
};

/// One table's part of a lookup. Tensors are contiguous and on the table's device, except that
/// `bags` gives the row stride of a pooled output.
struct TableLookup {
  int table_index = 0;
  Tensor ids;
  Tensor output;
  /// Whether `output` gets weights in its own dtype, or else the words that the table stores.
  /// `ShardEngine::can_convert` returns whether a table supports that, and `bags`.
  bool converts = false;
  Bags bags = {};
  std::int64_t* ids_copy = nullptr;
};

/// The StepStatus of an update on both devices. A GPU's is not read until it is requested.
class StepResult {
 public:
  bool is_on_gpu() const { return on_gpu_.numel() > 0; }
  /// Waits for a GPU. It first calls `wait_with_timeout`, for a GPU that depends on other ranks.
  StepStatus read_status(Context& context, FunctionRef<void()> wait_with_timeout) const;

 private:
  friend class ShardEngine;

  StepStatus on_host_;
  Tensor on_gpu_;
};

/// One shard's part of every table, and the operations on it. The local, lockstep and session
/// drivers all change it by `prepare_batch` and `apply_batches`. It knows no transport and no log.
class ShardEngine {
 public:
  ShardEngine(Context& context, const ShardEngineOptions& options);

  Context& get_context() const { return context_; }
  int get_shard_index() const { return shard_index_; }
  const Placement& get_placement() const { return placement_; }
  CapacityTracker& get_capacity() { return capacity_; }

  int get_table_count() const { return static_cast<int>(tables_.size()); }
  /// Throws InvalidArgument if there is no such table.
  ShardTable& get_table(int table_index);
  std::int64_t get_byte_count() const { return capacity_.get_table_bytes(); }

  /// Throws the error that `create_table` would return.
  void check_new_table(const TableOptions& options);
  /// The table gets the next index.
  Expected<> create_table(const TableOptions& options);
  /// Requires that no batch is prepared.
  void remove_tables_from(int table_index);

  /// Whether a lookup may have `converts` set and, if it `is_pooled`, bags.
  bool can_convert(int table_index, bool is_pooled);
  /// An invalid id reads as zeros, and is left for `Context::consume_invalid_index`.
  void read_rows(std::span<const TableLookup> lookups);
  /// Reads the stored words of one table, for contiguous `ids` and `output` on any device.
  void pull_rows(int table_index, const Tensor& ids, const Tensor& output);

  /// Reserves the capacity to apply `batch`, and changes nothing that is visible. `replaced` is a
  /// prepared batch that the caller will drop if this one is accepted.
  Expected<PreparedBatch> prepare_batch(UpdateBatch batch, const PreparedBatch* replaced = nullptr);
  /// Likewise for all of `batches`, or none. It moves from them.
  Expected<PooledVector<PreparedBatch>> prepare_batches(std::span<UpdateBatch> batches);
  /// Applies `batches` of one kind, in their order: their gradients as one
  /// step of each table that any of them names, or other updates one by one. It does not fail for
  /// capacity.
  StepResult apply_batches(std::span<const PreparedBatch> batches);

 private:
  void apply_update(UpdateKind kind, const TableUpdate& update);
  StepResult apply_step(std::span<const TableUpdate> updates, float gradient_scale);

  Context& context_;
  int shard_index_;
  Placement placement_;
  std::deque<ShardTable> tables_;
  CapacityTracker capacity_;
};

}  // namespace gradshard::detail
