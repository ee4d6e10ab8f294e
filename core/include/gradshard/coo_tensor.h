#pragma once

#include <gradshard/selected_rows.h>
#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <cstdint>
#include <optional>

namespace gradshard {

namespace detail {
struct UncheckedFactory;
}

/// A sparse tensor in coordinate form, laid out as PyTorch's. Entry `i` puts `values[i]` at
/// `indices[:, i]`. Entries may be in any order, and duplicates are summed. Copies share memory.
class CooTensor {
 public:
  /// An empty float32 vector.
  CooTensor();
  /// `indices` is int32 or int64, `sparse_dim` x `nnz`; `values` is `nnz` x the dense sizes, on the
  /// same device; neither is copied. Shapes are checked here, and the indices by each operation
  /// that depends on them.
  CooTensor(Tensor indices, Tensor values, const Shape& shape);
  /// Infers the shape with `smallest_shape`.
  CooTensor(const Tensor& indices, const Tensor& values);

  /// Returns the smallest shape that contains these entries.
  static Shape smallest_shape(const Tensor& indices, const Tensor& values,
                              const RunOptions& options = {});
  /// Has no entries. By default all dimensions are sparse.
  static CooTensor zeros(const Shape& shape, DType dtype, Device device = Device::cpu(),
                         std::optional<int> sparse_dim = {});
  /// Returns a coalesced tensor with an entry for each block that has a nonzero element.
  static CooTensor from_dense(const Tensor& dense, std::optional<int> sparse_dim = {},
                              const RunOptions& options = {});

  const Tensor& indices() const { return indices_; }
  const Tensor& values() const { return values_; }
  const Shape& shape() const { return shape_; }
  int sparse_dim() const { return static_cast<int>(indices_.size(0)); }
  int dense_dim() const { return shape_.rank() - sparse_dim(); }
  std::int64_t nnz() const { return indices_.size(1); }
  DType dtype() const { return values_.dtype(); }
  Device device() const { return values_.device(); }

  /// True only if the indices are known to be distinct and in row-major order. They are then
  /// read-only.
  bool is_coalesced() const { return is_coalesced_; }
  /// Sorts the indices in row-major order and sums duplicates, with the values in new memory.
  CooTensor coalesce(const RunOptions& options = {}) const;

  /// Returns a tensor with these indices and `values`, which must have the current values' shape.
  CooTensor with_values(Tensor values) const;
  Tensor to_dense(const RunOptions& options = {}) const;
  /// Requires a matrix. With one sparse dimension the result shares this memory; with two it has
  /// the rows that hold an entry, merged, with zeros elsewhere.
  SelectedRows to_selected_rows(const RunOptions& options = {}) const;
  /// Always a copy.
  CooTensor to(Device device, Stream stream = nullptr) const;
  CooTensor clone(Stream stream = nullptr) const { return to(device(), stream); }

  // Each result has its values in new memory. Two operands must have the same shape, dtype, device
  // and `sparse_dim`. For integer values, factors and exponents must be integers.

  /// Swaps two sparse dimensions, or two dense ones.
  CooTensor transpose(int axis, int other_axis, const RunOptions& options = {}) const;
  /// The result is coalesced if both operands are. Otherwise it concatenates their entries, unless
  /// their count would exceed the size of the sparse dimensions.
  CooTensor add(const CooTensor& other, const RunOptions& options = {}) const;
  CooTensor subtract(const CooTensor& other, const RunOptions& options = {}) const;
  /// The elementwise product, at the indices where both operands have an entry.
  CooTensor multiply(const CooTensor& other, const RunOptions& options = {}) const;
  CooTensor multiply(double factor, const RunOptions& options = {}) const;
  /// Requires floating-point values.
  CooTensor divide(double divisor, const RunOptions& options = {}) const;
  /// Applies to the coalesced entries. `exponent` must not be 0.
  CooTensor pow(double exponent, const RunOptions& options = {}) const;

  // In place. Multiplying and dividing by a number write to the values' memory; the others assign
  // new arrays to this handle, and do not affect its copies.
  CooTensor& transpose_in_place(int axis, int other_axis, const RunOptions& options = {});
  CooTensor& add_in_place(const CooTensor& other, const RunOptions& options = {});
  CooTensor& subtract_in_place(const CooTensor& other, const RunOptions& options = {});
  CooTensor& multiply_in_place(const CooTensor& other, const RunOptions& options = {});
  CooTensor& multiply_in_place(double factor, const RunOptions& options = {});
  CooTensor& divide_in_place(double divisor, const RunOptions& options = {});
  /// Drops all entries.
  CooTensor& zero();

  // These require floating-point values, and sum duplicates first.
  /// The `p`-norm of all elements, computed in float64. `p` is above 0, and may be infinite.
  double norm(double p = 2, const RunOptions& options = {}) const;
  /// Scales down to a Euclidean norm of at most `limit`. Throws if the norm is not finite.
  CooTensor clip_norm(double limit, const RunOptions& options = {}) const;
  /// Clamps each element to [-limit, limit].
  CooTensor clip_values(double limit, const RunOptions& options = {}) const;

  /// Whether both are valid operands of `add`, and their dense forms are equal.
  bool equals(const CooTensor& other, const RunOptions& options = {}) const;

 private:
  friend struct detail::UncheckedFactory;

  Tensor indices_;
  Tensor values_;
  Shape shape_;
  bool is_coalesced_ = false;
};

inline bool operator==(const CooTensor& a, const CooTensor& b) { return a.equals(b); }
inline CooTensor operator+(const CooTensor& a, const CooTensor& b) { return a.add(b); }
inline CooTensor operator-(const CooTensor& a, const CooTensor& b) { return a.subtract(b); }
inline CooTensor operator*(const CooTensor& a, const CooTensor& b) { return a.multiply(b); }
inline CooTensor operator*(const CooTensor& a, double b) { return a.multiply(b); }
inline CooTensor operator*(double a, const CooTensor& b) { return b.multiply(a); }
inline CooTensor operator/(const CooTensor& a, double b) { return a.divide(b); }
inline CooTensor& operator+=(CooTensor& a, const CooTensor& b) { return a.add_in_place(b); }
inline CooTensor& operator-=(CooTensor& a, const CooTensor& b) { return a.subtract_in_place(b); }
inline CooTensor& operator*=(CooTensor& a, const CooTensor& b) { return a.multiply_in_place(b); }
inline CooTensor& operator*=(CooTensor& a, double b) { return a.multiply_in_place(b); }
inline CooTensor& operator/=(CooTensor& a, double b) { return a.divide_in_place(b); }

}  // namespace gradshard
