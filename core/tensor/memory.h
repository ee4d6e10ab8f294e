#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <memory>

namespace gradshard::detail {

inline constexpr std::int64_t kHugePageBytes = std::int64_t{2} << 20;

constexpr std::int64_t round_up(std::int64_t bytes, std::int64_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// Throws OutOfMemory for more than 2^56 elements.
std::int64_t get_byte_count(const Shape& shape, DType dtype);

/// Memory aligned to at least a cache line. Large host blocks request huge pages.
std::shared_ptr<void> allocate(std::int64_t bytes, Device device);
/// Large host blocks use no physical memory until they are written.
std::shared_ptr<void> allocate_zeroed(std::int64_t bytes, Device device);

/// Frees the huge pages that lie entirely within `bytes` from `first`. They then read as zeros.
void release_pages(void* first, std::int64_t bytes);

inline constexpr std::int64_t kSuballocationAlignment = 64;

/// Splits a tensor off the front of the byte vector `block`, whose remainder stays aligned.
Tensor suballocate_tensor(Tensor& block, const Shape& shape, DType dtype);

/// Whether `tensor` owns a large host block, which `remap_tensor` can grow.
bool can_remap(const Tensor& tensor);
/// Moves the block to a larger tensor without copying it. The added bytes are zeros. All handles to
/// the old block become invalid, unless it throws OutOfMemory.
Tensor remap_tensor(const Tensor& tensor, const Shape& shape);

}  // namespace gradshard::detail
