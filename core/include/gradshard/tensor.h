#pragma once

#include <gradshard/device.h>
#include <gradshard/dtype.h>
#include <gradshard/shape.h>

#include <cstdint>
#include <memory>
#include <ranges>
#include <type_traits>
#include <utility>
#include <vector>

namespace gradshard {

/// A vector, array or span of elements.
template <class Range>
concept ElementRange = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                       Element<std::ranges::range_value_t<Range>>;

/// A handle to a dense, strided array on the host or a GPU. Copies share the elements.
///
/// A tensor constructed from a pointer or a named container borrows it, and is read-only if that is
/// const. Every other tensor owns its memory together with its copies and slices.
class Tensor {
 public:
  /// An empty float32 vector.
  Tensor() = default;

  template <Element T>
  Tensor(T* data, const Shape& shape, Device device = Device::cpu())
      : Tensor(data, dtype_of<T>(), shape, device, nullptr, !std::is_const_v<T>) {}

  /// Borrows a named container, and takes ownership of a temporary one.
  template <ElementRange Range>
  Tensor(Range&& range) {  // NOLINT(bugprone-forwarding-reference-overload): constrained
    if constexpr (std::ranges::borrowed_range<Range>) {
      *this = Tensor(std::ranges::data(range), {std::ranges::ssize(range)});
    } else {
      auto owned = std::make_shared<std::remove_cvref_t<Range>>(std::forward<Range>(range));
      *this = Tensor(*owned);
      owner_ = std::move(owned);
    }
  }

  template <ElementRange Range>
  Tensor(Range&& range, const Shape& shape)
      : Tensor(Tensor(std::forward<Range>(range)).reshape(shape)) {}

  /// Wraps contiguous memory that `owner`, if there is one, keeps alive.
  Tensor(const void* data, DType dtype, const Shape& shape, Device device,
         std::shared_ptr<void> owner, bool writable);

  static Tensor empty(const Shape& shape, DType dtype, Device device = Device::cpu());
  static Tensor zeros(const Shape& shape, DType dtype, Device device = Device::cpu());

  DType dtype() const { return dtype_; }
  Device device() const { return device_; }
  const Shape& shape() const { return shape_; }
  /// In elements.
  const Shape& strides() const { return strides_; }
  int rank() const { return shape_.rank(); }
  std::int64_t size(int axis) const;
  std::int64_t numel() const { return numel_; }
  std::int64_t bytes() const { return numel_ * size_of(dtype_); }
  bool is_contiguous() const;
  bool is_writable() const { return writable_; }

  /// Null if it borrows its memory.
  const std::shared_ptr<void>& owner() const { return owner_; }

  const void* raw() const { return data_; }
  /// Throws if the tensor is read-only.
  void* mutable_raw() const;
  /// Throws unless `T` is the element type.
  template <Element T>
  const T* data() const {
    require_dtype(dtype_of<T>());
    return static_cast<const T*>(raw());
  }
  template <Element T>
  T* mutable_data() const {
    require_dtype(dtype_of<T>());
    return static_cast<T*>(mutable_raw());
  }

  // Views of the same elements.
  Tensor slice(std::int64_t begin, std::int64_t end) const;  ///< Along the first axis.
  Tensor operator[](std::int64_t index) const;               ///< Drops the first axis.
  Tensor transpose(int axis, int other_axis) const;
  Tensor reshape(const Shape& shape) const;  ///< Requires a contiguous tensor.
  /// Any layout that stays within the elements this one spans. A stride of 0 repeats an element.
  Tensor strided(const Shape& shape, const Shape& strides) const;
  Tensor read_only() const;

  // Copies. Each has finished when it returns. Between two GPUs, the stream is the target's, and
  // the source must be ready.
  Tensor to(Device device, Stream stream = nullptr) const;  ///< Always new and contiguous.
  /// Rounds to nearest, between float32, float16 and bfloat16. Always new and contiguous.
  Tensor to(DType dtype, Stream stream = nullptr) const;
  void copy_from(const Tensor& source, Stream stream = nullptr) const;
  template <Element T>
  std::vector<T> to_vector(Stream stream = nullptr) const {
    std::vector<T> elements(numel_);
    Tensor(elements, shape_).copy_from(*this, stream);
    return elements;
  }

 private:
  void require_dtype(DType dtype) const;

  const void* data_ = nullptr;
  std::shared_ptr<void> owner_;
  Shape shape_{0};
  Shape strides_{1};
  std::int64_t numel_ = 0;
  Device device_;
  DType dtype_ = DType::float32;
  bool writable_ = true;
};

}  // namespace gradshard
