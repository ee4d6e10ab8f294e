#include "core/tensor/memory.h"

#include <sys/mman.h>

#include <cstring>
#include <new>

#include "core/base/throw_error.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail {
namespace {

constexpr std::align_val_t kCacheLineAlignment{64};

struct Unmapper {
  void operator()(void* start) const {
    if (bytes > 0) munmap(start, bytes);
  }

  std::size_t bytes;
};

/// One mapping, which starts and ends on a huge page boundary, or null.
std::shared_ptr<void> map_huge_pages(std::int64_t bytes) {
  const std::size_t rounded_bytes = round_up(bytes, kHugePageBytes);
  std::size_t space = rounded_bytes + kHugePageBytes;
  void* base = mmap(nullptr, space, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  void* start = base;
  std::align(kHugePageBytes, rounded_bytes, start, space);
  Unmapper{rounded_bytes + kHugePageBytes - space}(base);
  Unmapper{space - rounded_bytes}(static_cast<char*>(start) + rounded_bytes);
  madvise(start, rounded_bytes, MADV_HUGEPAGE);
  return {start, Unmapper{rounded_bytes}};
}

}  // namespace

std::int64_t get_byte_count(const Shape& shape, DType dtype) {
  constexpr std::int64_t kMaxElementCount = std::int64_t{1} << 56;
  const std::int64_t element_count = shape.numel();
  if (element_count > kMaxElementCount) {
    throw_error<OutOfMemory>("cannot allocate a tensor of shape {}: it has more than 2^56 elements",
                             to_string(shape));
  }
  return element_count * size_of(dtype);
}

std::shared_ptr<void> allocate(std::int64_t bytes, Device device) {
  if (device.is_cuda()) return gpu::allocate(bytes, device);
  try {
    if (bytes < kHugePageBytes) {
      return {operator new(bytes, kCacheLineAlignment),
              [](void* block) { operator delete(block, kCacheLineAlignment); }};
    }
    if (auto mapping = map_huge_pages(bytes)) return mapping;
    throw std::bad_alloc();
  } catch (const std::bad_alloc&) {
    throw_error<OutOfMemory>("cannot allocate {} bytes of host memory", bytes);
  }
}

std::shared_ptr<void> allocate_zeroed(std::int64_t bytes, Device device) {
  if (device.is_cuda()) return gpu::allocate_zeroed(bytes, device);
  auto memory = allocate(bytes, device);
  if (bytes < kHugePageBytes) std::memset(memory.get(), 0, bytes);  // New mappings are zeroed.
  return memory;
}

void release_pages(void* first, std::int64_t bytes) {
  auto space = static_cast<std::size_t>(bytes);
  if (std::align(kHugePageBytes, kHugePageBytes, first, space) != nullptr)
    madvise(first, space / kHugePageBytes * kHugePageBytes, MADV_DONTNEED);
}

Tensor suballocate_tensor(Tensor& block, const Shape& shape, DType dtype) {
  Tensor tensor(block.raw(), dtype, shape, block.device(), block.owner(), true);
  block = block.slice(round_up(tensor.bytes(), kSuballocationAlignment), block.numel());
  return tensor;
}

bool can_remap(const Tensor& tensor) {
  return std::get_deleter<Unmapper>(tensor.owner()) != nullptr;
}

Tensor remap_tensor(const Tensor& tensor, const Shape& shape) {
  const std::int64_t bytes = get_byte_count(shape, tensor.dtype());
  const std::size_t rounded_bytes = round_up(bytes, kHugePageBytes);
  Unmapper& source = *std::get_deleter<Unmapper>(tensor.owner());
  // The pages move into a new mapping, as the kernel's choice of address need not be aligned. But
  // an address-space limit may allow only the added bytes, and not both mappings.
  void* const old_start = tensor.owner().get();
  std::shared_ptr<void> target = map_huge_pages(bytes);
  if (!target || mremap(old_start, source.bytes, rounded_bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                        target.get()) == MAP_FAILED) {
    target = nullptr;
    void* start = mremap(old_start, source.bytes, rounded_bytes, MREMAP_MAYMOVE);
    if (start == MAP_FAILED)
      throw_error<OutOfMemory>("cannot grow a block of host memory to {} bytes", bytes);
    target = {start, Unmapper{rounded_bytes}};
  }
  source.bytes = 0;
  return {target.get(), tensor.dtype(), shape, Device::cpu(), target, true};
}

}  // namespace gradshard::detail
