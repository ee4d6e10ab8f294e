#pragma once

#include <deque>
#include <span>
#include <vector>

#include "server/storage/row_store.h"

namespace gradshard::detail {

/// Whether all of `bytes` are zero.
bool is_all_zeros(std::span<const std::byte> bytes);

/// Chooses the page size of a zeroed array on the host whose rows may be written sparsely, where
/// each row would otherwise take a huge page. The array is divided into regions. A region has base
/// pages until half of them are written, and then huge pages, which are faster to access.
class WrittenPages {
 public:
  /// `array` has a row for each slot, satisfies `can_remap`, and has not been written.
  explicit WrittenPages(const Tensor& array);

  /// Must precede a write to `slots`.
  void record_slots(const SlotSpan& slots);
  /// Must follow a write to the slots from `first` up to `end`. It frees the pages of zeros.
  void record_range(std::int64_t first, std::int64_t end);
  /// Whether all of the array has huge pages, so that no more writes need to be recorded.
  bool is_finished() const { return sparse_region_count_ == 0 && uncollapsed_.empty(); }

 private:
  std::span<std::byte> get_region(std::int64_t region_index) const;
  bool is_dense(std::int64_t region_index) const { return missing_page_counts_[region_index] <= 0; }
  void record_page(std::int64_t page_index);
  /// Replaces base pages by huge pages in up to `bytes` of the dense regions. That copies them.
  void collapse_pages(std::int64_t bytes);

  std::span<std::byte> memory_;
  std::int64_t row_bytes_;
  int page_shift_;
  std::int64_t region_bytes_;
  std::vector<bool> is_page_written_;
  std::vector<std::int64_t> missing_page_counts_;  // For each region, until it is dense.
  std::int64_t sparse_region_count_ = 0;
  std::deque<std::span<std::byte>> uncollapsed_;
};

}  // namespace gradshard::detail
