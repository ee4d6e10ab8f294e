#pragma once

#include "core/tensor/context.h"

// A slot is the storage of one row on its shard: its weights, followed by its optimizer state.

namespace gradshard::detail {

/// A list of slots, in the form that kernels take: slot `i` is `placement.get_slot(values[i])`. A
/// dense table's ids are therefore a SlotSpan as they are.
struct SlotSpan {
  IndexArray values = {};
  std::int64_t size = 0;
  std::int64_t value_limit = 0;  ///< Valid values are below this.
  Placement placement = {};
  bool may_have_missing_rows = false;  ///< Whether a value may be kNoRow.
  std::shared_ptr<void> owner = {};    ///< Of `values`, unless they are borrowed.
};

/// The contents of consecutive slots.
struct SlotArrays {
  SlotArrays slice(std::int64_t first, std::int64_t end) const {
    return {rows.slice(first, end),
            accumulators.numel() > 0 ? accumulators.slice(first, end) : accumulators};
  }

  /// Four-byte words: each row's weights and moments. In a checkpoint of a hashed table, each row
  /// ends with its KeyRecord.
  Tensor rows;
  Tensor accumulators;  ///< Row-wise Adagrad's. Empty for other optimizers.
};

enum class AccessMode : std::uint8_t { read, read_write };

struct SlotLayout {
  std::int64_t get_bytes() const { return 4 * (row_word_count + (has_accumulator ? 1 : 0)); }

  std::int64_t row_word_count = 0;
  bool has_accumulator = false;
};

/// Slots in the memory of a store's device.
struct ResidentRows {
  float* rows = nullptr;
  float* accumulators = nullptr;
  std::int64_t row_count = 0;
  SlotSpan indices;  ///< Each requested slot's index in the arrays.
};

/// Maps a table's slots to memory. A store never computes, and each call handles a batch of slots.
/// A slot reads as zeros until it is written. Pinned memory is valid until `reserve_slots`.
class RowStore {
 public:
  RowStore() = default;
  RowStore(const RowStore&) = delete;
  RowStore& operator=(const RowStore&) = delete;
  virtual ~RowStore() = default;

  /// Where kernels access pinned rows, and where a SlotSpan's values must be.
  virtual Device get_device() const = 0;

  /// Makes the slots below `slot_count` usable. If it throws OutOfMemory, no slot has changed.
  virtual void reserve_slots(Context& context, std::int64_t slot_count) = 0;
  /// Makes `slots` accessible to kernels.
  virtual ResidentRows pin_rows(SlotSpan slots, AccessMode mode) = 0;
  /// Likewise for consecutive slots, which are then contiguous.
  virtual SlotArrays pin_range(std::int64_t first, std::int64_t end, AccessMode mode) = 0;
  /// Should follow a write to pinned consecutive slots, as those of zeros may need no memory.
  virtual void trim_range(std::int64_t first, std::int64_t end) = 0;
  /// May free the memory of the slots from `first` on, whose contents are then unspecified.
  virtual void discard_slots(std::int64_t first) = 0;
  /// Copies `slots` to `output` on the host, which may have a larger row stride. A missing row
  /// reads as zeros.
  virtual void copy_rows(Context& context, const SlotSpan& slots, const SlotArrays& output) = 0;
};

}  // namespace gradshard::detail
