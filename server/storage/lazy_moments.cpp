#include "server/storage/lazy_moments.h"

#include <algorithm>
#include <cstring>

namespace gradshard::detail {

void LazyMoments::initialize_slots(const SlotSpan& slots, const ResidentRows& resident) {
  const SlotSpan& indices = resident.indices;
  for (std::int64_t i = 0; i < slots.size; ++i) {
    if (slots.values[i] == kNoRow) continue;
    auto is_initialized = is_initialized_[slots.placement.get_slot(slots.values[i])];
    if (is_initialized) continue;
    is_initialized = true;
    const std::int64_t index = indices.placement.get_slot(indices.values[i]);
    std::ranges::copy(initial_row_, resident.rows + index * std::ssize(initial_row_));
  }
}

Tensor LazyMoments::copy_range(std::int64_t first_slot, const Tensor& rows) const {
  Tensor copy = Tensor::empty(rows.shape(), DType::float32);
  const std::int64_t width = std::ssize(initial_row_);
  for (std::int64_t i = 0; i < rows.size(0); ++i) {
    const float* row =
        is_initialized_[first_slot + i] ? rows.data<float>() + i * width : initial_row_.data();
    std::memcpy(copy.mutable_data<float>() + i * width, row, 4 * width);
  }
  return copy;
}

void LazyMoments::mark_initialized(std::int64_t first_slot, const Tensor& rows) {
  std::fill_n(is_initialized_.begin() + first_slot, rows.size(0), true);
}

void LazyMoments::reset_initial_slots(std::int64_t first_slot, const Tensor& rows) {
  for (std::int64_t i = 0; i < rows.size(0); ++i) {
    const std::span row(rows.mutable_data<float>() + i * rows.size(1), initial_row_.size());
    if (std::memcmp(row.data(), initial_row_.data(), row.size_bytes()) != 0) continue;
    std::memset(row.data(), 0, row.size_bytes());
    is_initialized_[first_slot + i] = false;
  }
}

}  // namespace gradshard::detail
