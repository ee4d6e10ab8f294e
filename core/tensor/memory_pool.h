#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "core/base/function_ref.h"
#include "core/tensor/memory.h"

namespace gradshard::detail {

/// Allocates tensors and reuses their memory once no handle refers to it, so that a repeated
/// computation stops allocating. A block is reused only on the same stream, which orders its uses.
/// `allocate_tensor` is for one thread at a time, and its cost does not depend on the number of
/// live blocks. Any thread may destroy a tensor, even after the pool is destroyed.
class MemoryPool {
 public:
  using Allocator = std::function<std::shared_ptr<void>(std::int64_t bytes, Device device)>;

  explicit MemoryPool(Device device, Allocator allocator = allocate);
  MemoryPool(const MemoryPool&) = delete;
  MemoryPool& operator=(const MemoryPool&) = delete;
  ~MemoryPool();

  Tensor allocate_tensor(const Shape& shape, DType dtype);

  /// A CUDA graph may be replayed at any time, so its blocks stay reserved while the pool lives.
  struct StreamKey {
    Stream stream = nullptr;
    std::uint64_t graph_id = 0;  ///< Identifies the graph being captured; 0 for none.

    bool operator==(const StreamKey&) const = default;
  };
  void set_stream_key(StreamKey stream_key) { stream_key_ = stream_key; }

  /// Idle blocks beyond this limit are freed before another is allocated.
  void set_max_idle_bytes(std::int64_t bytes) { max_idle_bytes_ = bytes; }
  /// Frees the idle blocks of the current StreamKey without synchronising a GPU.
  void release_idle_blocks() noexcept;

 private:
  struct Block;
  struct FreeList;
  template <class T>
  struct ControlBlockAllocator;
  using Blocks = std::multimap<std::int64_t, std::unique_ptr<Block>>;  // By capacity.

  void collect_freed_blocks() noexcept;
  Blocks::iterator find_or_allocate(std::int64_t bytes);
  void free_idle_blocks_if(FunctionRef<bool(std::int64_t capacity, const Block&)> should_free);

  Device device_;
  Allocator allocator_;
  Blocks idle_blocks_;
  std::shared_ptr<FreeList> free_list_;
  std::int64_t max_idle_bytes_ = INT64_MAX;
  std::uint64_t allocation_count_ = 0;
  StreamKey stream_key_;
};

/// A pool of page-locked host memory for transfers with `gpu`.
MemoryPool make_pinned_pool(Device gpu);

}  // namespace gradshard::detail
