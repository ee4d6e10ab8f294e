#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <memory_resource>
#include <span>
#include <vector>

#include "core/base/function_ref.h"
#include "core/kernels/element_ops.h"
#include "core/kernels/kernel_args.h"
#include "core/tensor/memory_pool.h"

namespace gradshard::detail {

/// A vector on a context's memory pool, so that steps in the steady state do not use the heap.
template <class T>
using PooledVector = std::pmr::vector<T>;

/// The kernels and scratch memory of one device. CPU calls are synchronous; GPU calls are queued on
/// the stream passed to `enter_stream`. The back end attaches scratch to mutable arguments.
class Backend {
 public:
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual void build_plans(std::span<const PlanKernelArgs> args_list, PlanStatus* status) = 0;
  /// A GPU runs `make_plans`, which calls `build_plans` once, on a second stream, and
  /// `concurrent_work` on the first, which then waits only until the ids are read. `merge_rows` and
  /// `update_rows` wait for the complete plans.
  virtual void plan_concurrently(FunctionRef<void()> make_plans,
                                 FunctionRef<void()> concurrent_work) {
    make_plans();
    concurrent_work();
  }
  virtual void gather_rows(std::span<const GatherKernelArgs> args_list) = 0;
  virtual void merge_rows(std::span<MergeKernelArgs> args_list, DType dtype) = 0;
  /// Each element of `args_list` must be for a different table.
  virtual void update_rows(std::span<UpdateKernelArgs> args_list, StepStatus* status) = 0;
  virtual void for_each_element(const ElementOp& op, std::int64_t row_count,
                                std::int64_t column_count) = 0;
  /// Inclusive and in place.
  virtual void compute_prefix_sums(std::int64_t* values, std::int64_t count) = 0;
  /// Writes the positions of the ones in `flags` and returns their count. Synchronises a GPU.
  virtual std::int64_t select_flagged(const std::int64_t* flags, std::int64_t count,
                                      std::int64_t* positions) = 0;
  virtual void multiply_matrices(const ProductKernelArgs& args) = 0;

  /// Converts `input` to float32 rows without divisors, which are valid while the result lives.
  [[nodiscard]] Tensor widen_rows(SegmentSumInput& input) {
    if (!is_half_type(input.dtype) && input.divisors == nullptr) return {};
    Tensor rows = memory_pool_.allocate_tensor({input.row_count, input.dim}, DType::float32);
    for_each_element(WidenRows{input.values, input.dtype, input.stride, input.dim, input.divisors,
                               rows.mutable_data<float>()},
                     input.row_count, input.dim);
    input.values = rows.raw();
    input.stride = input.dim;
    input.divisors = nullptr;
    input.dtype = DType::float32;
    return rows;
  }

  /// On a GPU, `source` and `target` may be host memory.
  virtual void copy_bytes(const void* source, void* target, std::int64_t bytes) = 0;
  virtual void zero_bytes(void* memory, std::int64_t bytes) = 0;

  /// Work between `enter_stream` and `leave_stream` runs after all earlier work on any stream. A
  /// CUDA error is thrown by the next call that queues work.
  virtual void enter_stream(Stream /*stream*/) noexcept {}
  virtual void leave_stream() noexcept {}
  virtual void synchronize() {}
  /// Returns once queued copies have read the memory at `host`.
  virtual void wait_for_host_reads(const void* /*host*/) {}

  Device get_device() const { return device_; }
  MemoryPool& get_memory_pool() { return memory_pool_; }
  /// Host memory that `copy_bytes` accesses asynchronously. It is not reused in stream order.
  virtual MemoryPool& get_pinned_pool() { return memory_pool_; }
  /// Points into device memory.
  InvalidIndex* get_invalid_index() {
    return static_cast<InvalidIndex*>(invalid_index_.mutable_raw());
  }
  /// Must be called before the first kernel.
  void clear_invalid_index() {
    if (invalid_index_.numel() == 0)
      invalid_index_ = memory_pool_.allocate_tensor({sizeof(InvalidIndex)}, DType::byte);
    zero_bytes(get_invalid_index(), sizeof(InvalidIndex));
  }
  /// For a GPU, whose `update_rows` then adds each step to `totals`. An invalid index that has not
  /// been consumed moves there, and cancels the step.
  void set_step_totals(StepTotals* totals) { step_totals_ = totals; }
  /// Frees the scratch memory without synchronising. No kernel may follow.
  void release_scratch() noexcept {
    invalid_index_ = {};
    memory_pool_.release_idle_blocks();
  }

 protected:
  explicit Backend(Device device) : device_(device), memory_pool_(device) {}

  void attach_status(std::span<UpdateKernelArgs> args_list, StepStatus* status) const {
    for (UpdateKernelArgs& args : args_list) {
      args.skipped_row_count = &status->skipped_row_count;
      args.totals = step_totals_;
    }
  }

  /// Attaches buffers for the partial sums of hot rows, which are valid while the result lives.
  template <class Args>
  [[nodiscard]] Tensor attach_partials(std::span<Args> args_list, DType dtype) {
    const auto get_partial_bytes = [dtype](const Args& args) {
      return round_up(args.input.get_partial_row_count() * args.input.dim * size_of(dtype), 64);
    };
    std::int64_t total_bytes = 0;
    for (const Args& args : args_list) total_bytes += get_partial_bytes(args);
    Tensor scratch = memory_pool_.allocate_tensor({total_bytes}, DType::byte);
    auto* next = scratch.mutable_data<std::byte>();
    for (Args& args : args_list)
      args.input.partials = std::exchange(next, next + get_partial_bytes(args));
    return scratch;
  }

 private:
  Device device_;
  MemoryPool memory_pool_;
  Tensor invalid_index_;
  StepTotals* step_totals_ = nullptr;
};

}  // namespace gradshard::detail
