#include "core/tensor/memory_pool.h"

#include <gradshard/error.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail {

struct MemoryPool::Block {
  std::shared_ptr<void> memory;
  StreamKey stream_key;
  std::weak_ptr<FreeList> free_list;
  std::uint64_t last_allocation = 0;
  Blocks::node_type node = {};  ///< Owns the block while it is not in `idle_blocks_`.
  Block* next_free = nullptr;
  alignas(std::max_align_t) std::array<std::byte, 64> control_block = {};
};

/// A stack of freed blocks. It is lock-free, because a forked child could inherit a held lock.
struct MemoryPool::FreeList {
  FreeList() = default;
  FreeList(const FreeList&) = delete;
  FreeList& operator=(const FreeList&) = delete;
  ~FreeList() {
    pop_all([](Blocks::node_type) {});
  }

  void push_block(Block* block) {
    block->next_free = head.load();
    while (!head.compare_exchange_weak(block->next_free, block)) {
    }
  }
  template <class Consume>
  void pop_all(const Consume& consume) {
    if (head.load() == nullptr) return;
    for (Block* block = head.exchange(nullptr); block != nullptr;)
      consume(std::move(std::exchange(block, block->next_free)->node));
  }

  std::atomic<Block*> head = nullptr;
};

/// Stores a shared_ptr's control block inside the Block, so that creating a handle allocates
/// nothing. The control block is deallocated last, so the Block can then return to the free list.
template <class T>
struct MemoryPool::ControlBlockAllocator {
  using value_type = T;

  explicit ControlBlockAllocator(Block* block) : block(block) {}
  template <class Other>
  explicit ControlBlockAllocator(const ControlBlockAllocator<Other>& other) : block(other.block) {}

  T* allocate(std::size_t /*count*/) {
    static_assert(sizeof(T) <= sizeof block->control_block);
    return reinterpret_cast<T*>(block->control_block.data());
  }
  void deallocate(T* /*control_block*/, std::size_t /*count*/) {
    if (const auto free_list = block->free_list.lock()) return free_list->push_block(block);
    const Blocks::node_type orphan = std::move(block->node);
  }
  bool operator==(const ControlBlockAllocator&) const = default;

  Block* block;
};

MemoryPool::MemoryPool(Device device, Allocator allocator)
    : device_(device), allocator_(std::move(allocator)), free_list_(std::make_shared<FreeList>()) {}

MemoryPool::~MemoryPool() = default;

Tensor MemoryPool::allocate_tensor(const Shape& shape, DType dtype) {
  constexpr std::int64_t kMinBlockBytes = 256;
  const auto found = find_or_allocate(std::max(get_byte_count(shape, dtype), kMinBlockBytes));
  Block& block = *found->second;
  block.last_allocation = ++allocation_count_;
  block.node = idle_blocks_.extract(found);
  std::shared_ptr<void> handle(
      block.memory.get(), [](void*) {}, ControlBlockAllocator<std::byte>(&block));
  return {block.memory.get(), dtype, shape, device_, std::move(handle), true};
}

void MemoryPool::collect_freed_blocks() noexcept {
  free_list_->pop_all([this](Blocks::node_type block) {
    // Before the blocks of equal capacity, which are less likely to be cached.
    const auto insert_position = idle_blocks_.lower_bound(block.key());
    idle_blocks_.insert(insert_position, std::move(block));
  });
}

MemoryPool::Blocks::iterator MemoryPool::find_or_allocate(std::int64_t bytes) {
  constexpr std::int64_t kMaxBlockSizeRatio = 4;
  collect_freed_blocks();
  for (auto block = idle_blocks_.lower_bound(bytes);
       block != idle_blocks_.end() && block->first <= bytes * kMaxBlockSizeRatio; ++block) {
    if (block->second->stream_key == stream_key_) return block;
  }

  // Free the blocks that the new one supersedes, and those that have long been idle.
  constexpr std::uint64_t kMaxIdleAllocationCount = 1 << 14;
  std::int64_t idle_bytes = 0;
  free_idle_blocks_if([&](std::int64_t capacity, const Block& block) {
    const bool is_superseded =
        block.stream_key == stream_key_ && capacity < bytes && capacity >= bytes / 2;
    return is_superseded || allocation_count_ - block.last_allocation > kMaxIdleAllocationCount ||
           (idle_bytes += capacity) > max_idle_bytes_;
  });
  const std::int64_t capacity = bytes + bytes / 8;  // Sizes vary a little from step to step.
  auto block = std::make_unique<Block>(Block{nullptr, stream_key_, free_list_});
  try {
    block->memory = allocator_(capacity, device_);
  } catch (const OutOfMemory&) {
    if (stream_key_.graph_id != 0) throw;
    // Free all streams' blocks synchronously: a stream-ordered free would complete too late.
    std::erase_if(idle_blocks_,
                  [](const auto& entry) { return entry.second->stream_key.graph_id == 0; });
    block->memory = allocator_(capacity, device_);
  }
  return idle_blocks_.emplace(capacity, std::move(block));
}

void MemoryPool::release_idle_blocks() noexcept {
  collect_freed_blocks();
  free_idle_blocks_if([this](std::int64_t /*capacity*/, const Block& block) {
    return block.stream_key == stream_key_;
  });
}

void MemoryPool::free_idle_blocks_if(FunctionRef<bool(std::int64_t, const Block&)> should_free) {
  if (stream_key_.graph_id != 0) return;
  std::erase_if(idle_blocks_, [&](const Blocks::value_type& entry) {
    const Block& block = *entry.second;
    if (block.stream_key.graph_id != 0 || !should_free(entry.first, block)) return false;
    if (device_.is_cuda() && block.stream_key == stream_key_)
      gpu::free_in_stream_order(block.memory, stream_key_.stream);
    return true;
  });
}

MemoryPool make_pinned_pool(Device gpu) {
  return MemoryPool(Device::cpu(), [gpu = gpu.resolved()](std::int64_t bytes, Device /*host*/) {
    return gpu::allocate_pinned(bytes, gpu);
  });
}

}  // namespace gradshard::detail
