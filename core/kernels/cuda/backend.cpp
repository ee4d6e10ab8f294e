#include "core/kernels/backend.h"

#include <map>
#include <optional>
#include <utility>

#include "core/base/throw_error.h"
#include "core/kernels/cuda/api.h"
#include "core/kernels/cuda/cusparse.h"
#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail::gpu {
namespace {

/// Makes `device` current and opens a named profiler range.
struct KernelScope {
  KernelScope(Device device, const char* name) : scope(device.index()), range(name) {}

  DeviceScope scope;
  ProfileRange range;
};

/// A second stream for plans, and the events that order it against the caller's.
struct PlanStream {
  UniqueStream stream = make_high_priority_stream();
  Event forked = make_event();
  Event ids_read = make_event();
  Event finished = make_event();
};

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(Device device)
      : Backend(device), pinned_pool_(make_pinned_pool(device)), last_work_event_(make_event()) {}

  ~CudaBackend() override {
    const DeviceScope scope(get_device().index());
    cusparse_.reset();
  }

  void build_plans(std::span<const PlanKernelArgs> args_list, PlanStatus* status) override {
    const KernelScope scope(get_device(), "gradshard plan");
    gpu::launch_plan(args_list,
                     {status, get_invalid_index(), get_memory_pool(), stream_, ids_read_});
  }

  // The plans' memory belongs to the second stream. Each fork waits for the first stream, so a
  // block is reused only after the kernels there have read it.
  void plan_concurrently(FunctionRef<void()> make_plans,
                         FunctionRef<void()> concurrent_work) override {
    const DeviceScope scope(get_device().index());
    const PlanStream& plan_stream = get_plan_stream();
    Stream caller_stream = stream_;
    order_streams(caller_stream, plan_stream.stream.get(), plan_stream.forked);
    const auto leave_plan_stream = [&] {
      ids_read_ = nullptr;
      set_stream(caller_stream);
      has_pending_plans_ |= !is_capturing();
      return cudaEventRecord(plan_stream.finished.get(), plan_stream.stream.get());
    };
    // A capture may end before any push, and must have joined all its streams by then.
    const Event& awaited_event = is_capturing() ? plan_stream.finished : plan_stream.ids_read;
    ids_read_ = plan_stream.ids_read.get();
    set_stream(plan_stream.stream.get());
    try {
      make_plans();
      check_status(leave_plan_stream(), "ordering two streams");
      concurrent_work();
    } catch (...) {
      leave_plan_stream();
      cudaStreamWaitEvent(caller_stream, plan_stream.finished.get());
      throw;
    }
    check_status(cudaStreamWaitEvent(caller_stream, awaited_event.get()), "ordering two streams");
  }

  void gather_rows(std::span<const GatherKernelArgs> args_list) override {
    const KernelScope scope(get_device(), "gradshard gather");
    if (!args_list.empty() && args_list.front().bags.splits != nullptr) {
      gpu::launch_pool(args_list, get_invalid_index(), get_memory_pool(), stream_);
    } else {
      gpu::launch_gather(args_list, get_invalid_index(), stream_);
    }
  }

  void merge_rows(std::span<MergeKernelArgs> args_list, DType dtype) override {
    const KernelScope scope(get_device(), "gradshard merge");
    const Tensor partials = attach_partials(args_list, dtype);
    const Tensor arrival_counts =
        begin_sums(args_list, get_invalid_index(), get_memory_pool(), stream_);
    wait_for_plans();
    gpu::launch_merge(args_list, dtype, arrival_counts, stream_);
  }

  void update_rows(std::span<UpdateKernelArgs> args_list, StepStatus* status) override {
    const KernelScope scope(get_device(), "gradshard update");
    attach_status(args_list, status);
    const Tensor partials = attach_partials(args_list, DType::float32);
    const Tensor arrival_counts = begin_sums(args_list, status, is_capturing(), get_invalid_index(),
                                             get_memory_pool(), stream_);
    wait_for_plans();
    gpu::launch_update(args_list, arrival_counts, stream_);
  }

  void for_each_element(const ElementOp& op, std::int64_t row_count,
                        std::int64_t column_count) override {
    const KernelScope scope(get_device(), "gradshard elementwise");
    gpu::launch_for_each(op, row_count, column_count, stream_);
  }

  void compute_prefix_sums(std::int64_t* values, std::int64_t count) override {
    const KernelScope scope(get_device(), "gradshard prefix sum");
    gpu::launch_prefix_sums(values, count, get_memory_pool(), stream_);
  }

  std::int64_t select_flagged(const std::int64_t* flags, std::int64_t count,
                              std::int64_t* positions) override {
    const KernelScope scope(get_device(), "gradshard select");
    const Tensor device_count = get_memory_pool().allocate_tensor({1}, DType::int64);
    gpu::launch_select_flagged(flags, count, positions, device_count.mutable_data<std::int64_t>(),
                               get_memory_pool(), stream_);
    std::int64_t selected_count = 0;
    copy_bytes(device_count.raw(), &selected_count, sizeof selected_count);
    synchronize();
    return selected_count;
  }

  void multiply_matrices(const ProductKernelArgs& args) override {
    const KernelScope scope(get_device(), "gradshard multiply");
    if (!cusparse_) cusparse_.emplace();
    // cuSPARSE may multiply `out` by zero.
    zero_bytes(args.out, args.row_count * args.column_count * size_of(args.dtype));
    cusparse_->multiply_matrices(args, get_memory_pool(), stream_);
  }

  void copy_bytes(const void* source, void* target, std::int64_t bytes) override {
    const KernelScope scope(get_device(), "gradshard copy");
    if (bytes > 0)
      check_status(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream_), "copying");
  }

  void zero_bytes(void* memory, std::int64_t bytes) override {
    const KernelScope scope(get_device(), "gradshard zero");
    if (bytes > 0) check_status(cudaMemsetAsync(memory, 0, bytes, stream_), "zeroing memory");
  }

  // A capturing stream may not use an event from outside its graph. In that case the caller orders
  // the graph's launches against other calls.
  void enter_stream(Stream stream) noexcept override {
    const DeviceScope scope(get_device().index());
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    unsigned long long capture_id = 0;
    cudaStreamGetCaptureInfo(stream, &status, &capture_id);
    graph_id_ = status != cudaStreamCaptureStatusNone ? capture_id + 1 : 0;
    set_stream(stream);
    if (!is_capturing()) cudaStreamWaitEvent(stream, last_work_event_.get());
  }

  void leave_stream() noexcept override {
    const DeviceScope scope(get_device().index());
    if (!is_capturing()) cudaEventRecord(last_work_event_.get(), stream_);
  }

  void synchronize() override {
    const KernelScope scope(get_device(), "gradshard wait");
    check_status(cudaStreamSynchronize(stream_), "waiting for a stream");
  }

  // A copy from pageable memory has already read its source. A graph reads at each replay, when a
  // temporary buffer would no longer exist.
  void wait_for_host_reads(const void* host) override {
    const DeviceScope scope(get_device().index());
    cudaPointerAttributes memory{};
    check_status(cudaPointerGetAttributes(&memory, host), "querying pointer attributes");
    const bool is_pageable = memory.type == cudaMemoryTypeUnregistered;
    if (is_pageable && is_capturing())
      throw_error("a CUDA graph's inputs must be on the GPU, or contiguous in pinned memory");
    if (!is_pageable && !is_capturing()) synchronize();
  }

  MemoryPool& get_pinned_pool() override { return pinned_pool_; }

 private:
  bool is_capturing() const { return graph_id_ != 0; }

  void set_stream(Stream stream) {
    stream_ = stream;
    get_memory_pool().set_stream_key({stream, graph_id_});
  }

  const PlanStream& get_plan_stream() {
    std::optional<PlanStream>& plan_stream =
        is_capturing() ? capture_plan_streams_[stream_] : plan_stream_;
    if (plan_stream) return *plan_stream;
    const RelaxedCaptureScope relaxed;
    return plan_stream.emplace();
  }

  void wait_for_plans() {
    if (!std::exchange(has_pending_plans_, false)) return;
    cudaEvent_t finished = plan_stream_->finished.get();
    if (!is_capturing())
      return check_status(cudaStreamWaitEvent(stream_, finished), "waiting for a plan");
    const RelaxedCaptureScope relaxed;  // A graph cannot wait for work outside itself.
    check_status(cudaEventSynchronize(finished), "waiting for a plan");
  }

  MemoryPool pinned_pool_;
  Event last_work_event_;
  std::optional<Cusparse> cusparse_;
  Stream stream_ = nullptr;
  std::uint64_t graph_id_ = 0;  // As in MemoryPool::StreamKey.
  std::optional<PlanStream> plan_stream_;
  // A stream stays in a capture until the capture ends. A capture's branches are unordered, so
  // their plans must not share memory, and each capturing stream has its own PlanStream.
  std::map<Stream, std::optional<PlanStream>> capture_plan_streams_;
  cudaEvent_t ids_read_ = nullptr;  // Set within `plan_concurrently`.
  bool has_pending_plans_ = false;  // On `plan_stream_`.
};

}  // namespace

std::unique_ptr<Backend> make_backend(Device device) {
  const DeviceScope scope(device.index());
  return std::make_unique<CudaBackend>(device);
}

}  // namespace gradshard::detail::gpu
