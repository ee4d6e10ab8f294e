#pragma once

#include <gradshard/table_options.h>

#include "server/storage/row_store.h"
#include "server/storage/slot_index.h"

namespace gradshard::detail {

/// Writes a table's initial weights and optimizer state. They depend only on its options and on
/// each row's id.
class RowInitializer {
 public:
  explicit RowInitializer(const TableOptions& options);

  std::uint64_t get_seed() const { return weights_.seed; }
  bool has_zero_weights() const { return has_zero_weights_; }
  bool has_zero_moments() const { return initial_moment_ == 0; }
  /// Writes the initial optimizer state into a slot of zeros on the host.
  void write_moments(float* row) const;

  /// `rows` are all slots of a dense table's shard, and are zeros.
  void initialize_shard(Context& context, const Tensor& rows, Placement placement,
                        int shard_index) const;
  /// Overwrites the slots of `new_rows`, which are on the host.
  void initialize_slots(Context& context, RowStore& store, SlotLayout layout,
                        const NewRows& new_rows) const;
  /// Writes the weights of the `ids` whose slot is missing into their rows of `output`. That is on
  /// the host, has the format of the table's weights, and is zero in those rows.
  void initialize_missing_rows(Context& context, IndexArray ids, const SlotSpan& slots,
                               const Tensor& output) const;

 private:
  void write_weights(Context& context, std::span<const std::int64_t> keys,
                     const std::int64_t* row_indices, float* rows, std::int64_t stride) const;

  InitialWeights weights_;
  bool has_zero_weights_;
  float initial_moment_;  // Adagrad's and FTRL's initial_accumulator_value.
  DType dtype_;
  std::int64_t dim_;
};

}  // namespace gradshard::detail
