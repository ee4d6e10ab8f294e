#pragma once

#include <array>
#include <deque>

#include "server/engine/update_batch.h"
#include "server/storage/shard_table.h"

namespace gradshard::detail {

/// Holds the temporary memory for applying the prepared batches, so that applying cannot fail.
class ScratchReservation {
 public:
  explicit ScratchReservation(const std::deque<ShardTable>& tables) : tables_(tables) {}

  void add_batch(const UpdateBatch& batch) { count_batch(batch, 1); }
  void remove_batch(const UpdateBatch& batch) { count_batch(batch, -1); }
  /// For all batches except `replaced`, which may be null. Throws OutOfMemory.
  void allocate_memory(Context& context, const UpdateBatch* replaced);
  /// Returns the memory to the context's pool.
  void release_memory() { memory_ = {}; }

 private:
  struct Requirement {
    std::array<std::int64_t, 2> bytes = {};  ///< On the host and on the GPU.
    std::int64_t concatenation_bytes = 0;    ///< On the host, if there are several batches.
    std::int64_t batch_count = 0;
  };

  void count_batch(const UpdateBatch& batch, int sign);

  const std::deque<ShardTable>& tables_;
  Requirement required_;
  std::array<Tensor, 2> memory_;
};

}  // namespace gradshard::detail
