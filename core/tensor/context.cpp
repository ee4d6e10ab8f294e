#include "core/tensor/context.h"

#include <algorithm>

#include "core/base/throw_error.h"
#include "core/kernels/cpu/backend.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard {

Workspace::Workspace(int threads) : context_(std::make_unique<detail::Context>(*this, threads)) {}
Workspace::~Workspace() = default;

namespace detail {
namespace {

constexpr std::pmr::pool_options kVectorPoolOptions{.largest_required_pool_block = 1 << 20};

void copy_strided(Backend& backend, const Tensor& source, const Tensor& target) {
  check_writable(target);
  // A vector becomes a column, because threads divide the rows.
  const bool is_vector = source.rank() == 1;
  const Shape shape = is_vector ? source.shape().joined({1}) : source.shape();
  const std::int64_t column_count = shape[shape.rank() - 1];
  backend.for_each_element(
      CopyStrided{source.raw(), target.mutable_raw(), static_cast<int>(size_of(source.dtype())),
                  shape.rank(), make_axes(shape), make_axes(source.strides()),
                  make_axes(target.strides())},
      source.numel() / column_count, column_count);
}

}  // namespace

void check_writable(const Tensor& tensor) {
  tensor.mutable_raw();
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape()[axis] > 1 && tensor.strides()[axis] == 0) {
      throw_error("cannot write to a tensor with strides {}: its elements overlap",
                  to_string(tensor.strides()));
    }
  }
}

Axes make_axes(const Shape& shape) {
  Axes axes{};
  std::ranges::copy(shape, axes.begin());
  return axes;
}

Context::Context(Workspace& owner, int thread_count)
    : owner_(owner),
      thread_pool_(thread_count),
      vector_memory_(std::make_shared<std::pmr::synchronized_pool_resource>(kVectorPoolOptions)),
      cpu_(cpu::make_backend(thread_pool_, vector_memory_.get())) {
  cpu_->clear_invalid_index();
}

Backend& Context::get_backend(Device device) {
  if (device.is_cpu()) return *cpu_;
  if (!gpu_) {
    auto backend = gpu::make_backend(device.resolved());
    backend->enter_stream(stream_);
    backend->clear_invalid_index();
    gpu_ = std::move(backend);
  }
  if (device != Device::cuda() && device != gpu_->get_device()) {
    throw_error(
        "cannot use {}: a cluster or workspace has one GPU per process, and this one uses {}",
        to_string(device), to_string(gpu_->get_device()));
  }
  return *gpu_;
}

Tensor Context::allocate_zeroed_tensor(const Shape& shape, DType dtype, Device device) {
  Tensor tensor = allocate_tensor(shape, dtype, device);
  get_backend(device).zero_bytes(tensor.mutable_raw(), tensor.bytes());
  return tensor;
}

void Context::copy_tensor(const Tensor& source, const Tensor& target) {
  if (source.numel() == 0) return;
  if (source.dtype() != target.dtype()) {
    if (!target.is_contiguous() || source.device() != target.device())
      return copy_tensor(convert_dtype(source, target.dtype()), target);
    const Tensor contiguous_source = make_contiguous(source, target.device());
    get_backend(target.device())
        .for_each_element(ConvertElements{contiguous_source.raw(), source.dtype(),
                                          target.mutable_raw(), target.dtype()},
                          source.numel(), 1);
  } else if (source.is_contiguous() && target.is_contiguous()) {
    Backend& backend = get_backend(source.device().is_cuda() ? source.device() : target.device());
    backend.copy_bytes(source.raw(), target.mutable_raw(), source.bytes());
    if (target.device().is_cpu()) {
      backend.synchronize();
    } else if (source.device().is_cpu()) {
      backend.wait_for_host_reads(source.raw());
    }
  } else if (source.device() == target.device()) {
    copy_strided(get_backend(target.device()), source, target);
  } else if (source.is_contiguous()) {
    copy_tensor(make_contiguous(source, target.device()), target);
  } else {
    copy_tensor(make_contiguous(source, source.device()), target);
  }
}

Tensor Context::make_contiguous(const Tensor& tensor, Device device) {
  if (tensor.device() == device && tensor.is_contiguous()) return tensor;
  Tensor result = allocate_tensor(tensor.shape(), tensor.dtype(), device);
  copy_tensor(tensor, result);
  return result;
}

Tensor Context::convert_dtype(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  Tensor result = allocate_tensor(tensor.shape(), dtype, tensor.device());
  copy_tensor(tensor, result);
  return result;
}

std::optional<InvalidIndex> Context::consume_invalid_index(Device device) {
  Backend& backend = get_backend(device);
  InvalidIndex invalid_index;
  backend.copy_bytes(backend.get_invalid_index(), &invalid_index, sizeof invalid_index);
  backend.synchronize();
  if (!invalid_index.exists()) return std::nullopt;
  backend.clear_invalid_index();
  return invalid_index;
}

void Context::synchronize() {
  if (gpu_) gpu_->synchronize();
}

void Context::switch_stream(Stream stream) {
  if (scope_depth_ > 0 && stream == stream_) return;
  if (gpu_) {
    if (scope_depth_ > 0) gpu_->leave_stream();
    gpu_->enter_stream(stream);
  }
  stream_ = stream;
}

StreamScope::StreamScope(Context& context, Stream stream)
    : context_(context), outer_stream_(context.stream_) {
  enter_scope(stream);
}

StreamScope::StreamScope(const RunOptions& options)
    : context_((options.workspace != nullptr ? *options.workspace : temporary_workspace_.emplace())
                   .context()),
      outer_stream_(context_.stream_) {
  enter_scope(options.stream);
}

void StreamScope::enter_scope(Stream stream) {
  context_.switch_stream(stream);
  ++context_.scope_depth_;
}

StreamScope::~StreamScope() {
  if (--context_.scope_depth_ > 0) {
    context_.switch_stream(outer_stream_);
  } else if (context_.gpu_) {
    if (temporary_workspace_) context_.gpu_->release_scratch();
    context_.gpu_->leave_stream();
  }
}

}  // namespace detail
}  // namespace gradshard
