#pragma once

#include <span>
#include <vector>

#include "server/storage/row_store.h"

namespace gradshard::detail {

/// For a dense table on the host whose weights start as zeros, and whose optimizer state does not.
/// A slot stays zeros, which take no memory, until it is first written.
class LazyMoments {
 public:
  /// `initial_row` has the words that every slot starts with.
  LazyMoments(std::vector<float> initial_row, std::int64_t slot_count)
      : initial_row_(std::move(initial_row)), is_initialized_(slot_count) {}

  bool is_initialized(std::int64_t slot) const { return is_initialized_[slot]; }
  /// Must precede a write to `slots`, which are pinned as `resident`.
  void initialize_slots(const SlotSpan& slots, const ResidentRows& resident);

  // `rows` are the consecutive slots from `first_slot`.

  /// Returns a copy in which all slots are initialized.
  Tensor copy_range(std::int64_t first_slot, const Tensor& rows) const;
  /// For a write of all their words.
  void mark_initialized(std::int64_t first_slot, const Tensor& rows);
  /// Turns the slots that equal the initial row back into zeros.
  void reset_initial_slots(std::int64_t first_slot, const Tensor& rows);

 private:
  std::vector<float> initial_row_;
  std::vector<bool> is_initialized_;
};

}  // namespace gradshard::detail
