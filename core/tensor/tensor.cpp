#include <gradshard/tensor.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "core/base/throw_error.h"
#include "core/kernels/cuda/runtime.h"
#include "core/tensor/context.h"
#include "core/tensor/memory.h"

namespace gradshard {

using detail::throw_error;

namespace {

Shape compute_row_major_strides(const Shape& shape) {
  Shape strides = shape;
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return strides;
}

/// The number of elements from a layout's first to its last, inclusive.
__int128 compute_extent(const Shape& shape, const Shape& strides) {
  if (shape.numel() == 0) return 0;
  __int128 last = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) last += __int128{shape[axis] - 1} * strides[axis];
  return last + 1;
}

}  // namespace

std::string to_string(DType dtype) {
  constexpr std::array kNames{"byte",    "int32",   "int64",   "float32",
                              "float64", "float16", "bfloat16"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

Tensor::Tensor(const void* data, DType dtype, const Shape& shape, Device device,
               std::shared_ptr<void> owner, bool writable)
    : data_(data),
      owner_(std::move(owner)),
      shape_(shape),
      numel_(shape.numel()),
      device_(device.resolved()),
      dtype_(dtype),
      writable_(writable) {
  strides_ = compute_row_major_strides(shape);
  if (data == nullptr && numel_ > 0)
    throw_error("data is null for a non-empty tensor of shape {}", to_string(shape));
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device) {
  const auto memory = detail::allocate(detail::get_byte_count(shape, dtype), device.resolved());
  return {memory.get(), dtype, shape, device, memory, true};
}

Tensor Tensor::zeros(const Shape& shape, DType dtype, Device device) {
  const auto memory =
      detail::allocate_zeroed(detail::get_byte_count(shape, dtype), device.resolved());
  return {memory.get(), dtype, shape, device, memory, true};
}

std::int64_t Tensor::size(int axis) const {
  if (axis < 0 || axis >= rank()) throw_error("shape {} has no axis {}", to_string(shape_), axis);
  return shape_[axis];
}

bool Tensor::is_contiguous() const {
  if (numel_ == 0) return true;
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape_[axis] != 1 && strides_[axis] != expected) return false;
    expected *= shape_[axis];
  }
  return true;
}

void* Tensor::mutable_raw() const {
  if (!writable_) throw_error("cannot write to a tensor that views const memory");
  return const_cast<void*>(data_);
}

void Tensor::require_dtype(DType dtype) const {
  if (dtype != dtype_)
    throw_error("cannot access a tensor of dtype {} as {}", to_string(dtype_), to_string(dtype));
}

Tensor Tensor::slice(std::int64_t begin, std::int64_t end) const {
  if (begin < 0 || begin > end || end > size(0)) {
    throw_error("slice [{}, {}) is out of range for shape {}", begin, end, to_string(shape_));
  }
  Tensor view = *this;
  view.shape_[0] = end - begin;
  view.numel_ = view.shape_.numel();
  if (view.numel_ > 0) {
    view.data_ = static_cast<const std::byte*>(data_) + begin * strides_[0] * size_of(dtype_);
  }
  return view;
}

Tensor Tensor::operator[](std::int64_t index) const {
  if (index < 0 || index >= size(0))
    throw_error("index {} is out of range for shape {}", index, to_string(shape_));
  Tensor view = slice(index, index + 1);
  view.shape_ = shape_.from(1);
  view.strides_ = strides_.from(1);
  return view;
}

Tensor Tensor::transpose(int axis, int other_axis) const {
  const std::int64_t axis_size = size(axis);
  const std::int64_t other_size = size(other_axis);
  Tensor view = *this;
  view.shape_[axis] = other_size;
  view.shape_[other_axis] = axis_size;
  std::swap(view.strides_[axis], view.strides_[other_axis]);
  return view;
}

Tensor Tensor::reshape(const Shape& shape) const {
  if (shape == shape_) return *this;
  if (shape.numel() != numel_) {
    throw_error("cannot reshape {} to {}: the element counts differ", to_string(shape_),
                to_string(shape));
  }
  if (!is_contiguous())
    throw_error("cannot reshape a non-contiguous tensor with strides {}", to_string(strides_));
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = compute_row_major_strides(shape);
  return view;
}

Tensor Tensor::strided(const Shape& shape, const Shape& strides) const {
  if (shape.rank() != strides.rank() ||
      std::ranges::any_of(strides, [](std::int64_t stride) { return stride < 0; }) ||
      compute_extent(shape, strides) > compute_extent(shape_, strides_)) {
    throw_error("shape {} with strides {} does not fit in a tensor of shape {}", to_string(shape),
                to_string(strides), to_string(shape_));
  }
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = strides;
  view.numel_ = shape.numel();
  return view;
}

Tensor Tensor::read_only() const {
  Tensor view = *this;
  view.writable_ = false;
  return view;
}

Tensor Tensor::to(Device device, Stream stream) const {
  Tensor copy = empty(shape_, dtype_, device);
  copy.copy_from(*this, stream);
  return copy;
}

Tensor Tensor::to(DType dtype, Stream stream) const {
  if (dtype != dtype_ && !(detail::is_weight_type(dtype) && detail::is_weight_type(dtype_)))
    throw_error("cannot convert {} to {}", to_string(dtype_), to_string(dtype));
  Tensor copy = empty(shape_, dtype, device_);
  const detail::StreamScope scope({.stream = stream});
  scope.get_context().copy_tensor(*this, copy);
  scope.get_context().synchronize();
  return copy;
}

void Tensor::copy_from(const Tensor& source, Stream stream) const {
  if (source.shape_ != shape_ || source.dtype_ != dtype_) {
    throw_error("cannot copy {} {} into {} {}: dtype and shape must match",
                to_string(source.dtype_), to_string(source.shape_), to_string(dtype_),
                to_string(shape_));
  }
  if (numel_ == 0) return;
  if (source.is_contiguous() && is_contiguous()) {
    const Device copy_device = device_.is_cuda() ? device_ : source.device_;
    if (copy_device.is_cuda())
      return detail::gpu::copy_bytes(source.raw(), mutable_raw(), bytes(), copy_device, stream);
    std::memmove(mutable_raw(), source.raw(), bytes());
    return;
  }
  const detail::StreamScope scope({.stream = stream});
  if (source.device_.is_cuda() && device_.is_cuda() && source.device_ != device_) {
    scope.get_context().get_backend(device_).synchronize();
    return copy_from(source.to(Device::cpu()), stream);  // A context has one GPU.
  }
  scope.get_context().copy_tensor(source, *this);
  scope.get_context().synchronize();
}

}  // namespace gradshard
