#pragma once

#include <vector>

#include "server/storage/row_store.h"
#include "server/storage/written_pages.h"

namespace gradshard::detail {

/// Keeps all slots in the memory of the host or of a GPU, so pinning costs nothing. On the host,
/// a large store grows without a copy, and its slots take no memory until they are written.
class MemoryRowStore final : public RowStore {
 public:
  /// `is_sparse` is for a store on the host that is reserved once, and of which only scattered
  /// slots may ever be written.
  MemoryRowStore(SlotLayout layout, Device device, bool is_sparse = false);

  Device get_device() const override { return arrays_.rows.device(); }
  void reserve_slots(Context& context, std::int64_t slot_count) override;
  ResidentRows pin_rows(SlotSpan slots, AccessMode mode) override;
  SlotArrays pin_range(std::int64_t first, std::int64_t end, AccessMode mode) override;
  void trim_range(std::int64_t first, std::int64_t end) override;
  void discard_slots(std::int64_t first) override;
  void copy_rows(Context& context, const SlotSpan& slots, const SlotArrays& output) override;

 private:
  SlotLayout layout_;
  bool is_sparse_;
  SlotArrays arrays_;
  std::int64_t capacity_ = 0;
  std::vector<WrittenPages> sparse_arrays_;  // Those that do not have huge pages throughout.
};

}  // namespace gradshard::detail
