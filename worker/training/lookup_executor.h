#pragma once

#include <gradshard/table.h>

#include <memory>
#include <span>

#include "worker/training/lookup_state.h"
#include "worker/training/training_context.h"

namespace gradshard::detail {

/// Turns ids into rows. It plans the ids, pulls each distinct row once, and expands those to the
/// result. A local shard on the result's device gathers the result directly.
///
/// Invalid input is sent as an empty pull, so that a collective call stays matched, and
/// `finish_lookup` throws its error.
class LookupExecutor : private TrainingContext {
 public:
  explicit LookupExecutor(const TrainingContext& worker) : TrainingContext(worker) {}

  std::shared_ptr<LookupState> start_lookup(std::span<const LookupPart> parts,
                                            std::span<const RowPlan> plans = {});
  /// For parts whose construction may itself reject the input.
  std::shared_ptr<LookupState> start_lookup(std::span<const int> table_indices,
                                            FunctionRef<LookupPart(std::size_t index)> make_part);
  /// Records the current exception.
  std::shared_ptr<LookupState> start_rejected_lookup(std::span<const int> table_indices);
  Found finish_lookup(const std::shared_ptr<LookupState>& lookup);

 private:
  void prepare_lookup(std::span<const LookupPart> parts, LookupState& lookup);
  void gather_directly(ShardEngine& engine, std::span<const LookupPart> parts, LookupState& lookup,
                       Device device);
  void keep_rows(ShardEngine& engine, std::span<const LookupPart> parts, LookupState& lookup,
                 Device device);
  bool try_gather_and_plan(ShardEngine& engine, std::span<const TableLookup> reads,
                           LookupState& lookup, Device device);
  void expand_rows(LookupState& lookup);
  /// Calls `gather` with an output for each part that kernels on `device` can write.
  void write_results(const LookupState& lookup, Device device,
                     FunctionRef<void(std::span<const Tensor>)> gather);
};

}  // namespace gradshard::detail
