#pragma once

#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <memory>
#include <memory_resource>
#include <optional>

#include "core/kernels/backend.h"
#include "core/kernels/cpu/thread_pool.h"

namespace gradshard::detail {

/// Keeps its memory resource alive as long as any allocation from it.
template <class T>
struct OwningAllocator {
  using value_type = T;

  OwningAllocator(std::shared_ptr<std::pmr::memory_resource> memory) : memory(std::move(memory)) {}
  template <class Other>
  OwningAllocator(const OwningAllocator<Other>& other) : memory(other.memory) {}

  T* allocate(std::size_t count) {
    return std::pmr::polymorphic_allocator<T>(&*memory).allocate(count);
  }
  void deallocate(T* block, std::size_t count) {
    std::pmr::polymorphic_allocator<T>(&*memory).deallocate(block, count);
  }
  bool operator==(const OwningAllocator&) const = default;

  std::shared_ptr<std::pmr::memory_resource> memory;
};

/// The back ends of the CPU and at most one GPU. For one thread at a time, within a `StreamScope`.
class Context {
 public:
  Context(Workspace& owner, int thread_count);

  /// The context binds to the first GPU that is requested, and throws for any other.
  Backend& get_backend(Device device);

  template <class T>
  PooledVector<T> make_vector() {
    return PooledVector<T>(vector_memory_.get());
  }
  /// The result, and the pooled vectors in it, may outlive the context.
  template <class T, class... Args>
  std::shared_ptr<T> make_shared(Args&&... args) {
    return std::allocate_shared<T>(OwningAllocator<T>{vector_memory_}, std::forward<Args>(args)...);
  }

  Tensor allocate_tensor(const Shape& shape, DType dtype, Device device) {
    return get_backend(device).get_memory_pool().allocate_tensor(shape, dtype);
  }
  Tensor allocate_zeroed_tensor(const Shape& shape, DType dtype, Device device);

  /// Copies between any layouts, devices and weight types. Host accesses are complete on return.
  void copy_tensor(const Tensor& source, const Tensor& target);
  /// Returns `tensor` if it is contiguous and on `device`, else a copy that is.
  Tensor make_contiguous(const Tensor& tensor, Device device);
  /// Returns `tensor` if it has `dtype`, else a converted contiguous copy.
  Tensor convert_dtype(const Tensor& tensor, DType dtype);
  /// Returns and clears the invalid index that kernels on `device` reported. Synchronises a GPU.
  std::optional<InvalidIndex> consume_invalid_index(Device device);
  /// Waits until the GPU, if one is in use, has finished this context's work.
  void synchronize();

  const cpu::ThreadPool& get_thread_pool() const { return thread_pool_; }
  Stream get_stream() const { return stream_; }
  /// Options that run a public operation in this context and on its current stream.
  RunOptions get_run_options() const { return {stream_, &owner_}; }
  std::optional<Device> get_gpu() const {
    return gpu_ ? std::optional(gpu_->get_device()) : std::nullopt;
  }

 private:
  friend class StreamScope;

  void switch_stream(Stream stream);

  Workspace& owner_;
  cpu::ThreadPool thread_pool_;
  // Synchronised, because any thread may destroy a handle that holds pooled vectors.
  std::shared_ptr<std::pmr::synchronized_pool_resource> vector_memory_;
  std::unique_ptr<Backend> cpu_;
  std::unique_ptr<Backend> gpu_;
  Stream stream_ = nullptr;
  int scope_depth_ = 0;
};

/// Directs a context's GPU work to `stream` for its lifetime. Scopes may nest.
class StreamScope {
 public:
  StreamScope(Context& context, Stream stream);
  /// Uses `options.workspace` or, if that is null, a temporary workspace.
  explicit StreamScope(const RunOptions& options);
  StreamScope(const StreamScope&) = delete;
  StreamScope& operator=(const StreamScope&) = delete;
  ~StreamScope();

  Context& get_context() const { return context_; }

 private:
  void enter_scope(Stream stream);

  std::optional<Workspace> temporary_workspace_;
  Context& context_;
  Stream outer_stream_;
};

/// For a contiguous int32 or int64 tensor.
inline IndexArray make_index_array(const Tensor& indices) {
  return {indices.raw(), indices.dtype() == DType::int64};
}

inline IndexOutput make_index_output(const Tensor& indices) {
  return {indices.mutable_raw(), indices.dtype() == DType::int64};
}

/// Throws if `tensor` is read-only or repeats an element.
void check_writable(const Tensor& tensor);

Axes make_axes(const Shape& shape);

}  // namespace gradshard::detail
