#pragma once

#include <gradshard/coo_tensor.h>
#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <cstdint>

namespace gradshard {

enum class Layout : std::uint8_t { csr, csc };

/// A matrix of compressed rows (CSR) or columns (CSC), or a batch of them with equal nnz, laid out
/// as PyTorch's. In CSR, row `r` has the entries from `compressed_indices[r]` up to
/// `compressed_indices[r + 1]`, and `plain_indices` has their columns, ascending and distinct.
class CompressedTensor {
 public:
  /// The three arrays begin with the batch dimensions of `shape`. The indices, both int32 or both
  /// int64, are checked and copied, so they stay valid; the values are not copied.
  CompressedTensor(Layout layout, const Tensor& compressed_indices, const Tensor& plain_indices,
                   Tensor values, const Shape& shape, const RunOptions& options = {});

  /// Sums duplicates, in new memory. All dimensions must be sparse; all but the last two become
  /// batch dimensions.
  static CompressedTensor from_coo(const CooTensor& tensor, Layout layout,
                                   const RunOptions& options = {});
  static CompressedTensor from_dense(const Tensor& dense, Layout layout,
                                     const RunOptions& options = {});

  Layout layout() const { return layout_; }
  const Tensor& compressed_indices() const { return compressed_indices_; }
  const Tensor& plain_indices() const { return plain_indices_; }
  const Tensor& values() const { return values_; }
  const Shape& shape() const { return shape_; }
  int batch_dim() const { return shape_.rank() - 2; }
  /// The number of entries in each matrix.
  std::int64_t nnz() const { return values_.size(batch_dim()); }
  DType dtype() const { return values_.dtype(); }
  Device device() const { return values_.device(); }

  /// Keeps the entry order, and shares contiguous values. The result is coalesced only for CSR.
  CooTensor to_coo(const RunOptions& options = {}) const;
  Tensor to_dense(const RunOptions& options = {}) const;
  /// Returns this tensor if it already has `layout`.
  CompressedTensor to_layout(Layout layout, const RunOptions& options = {}) const;
  /// Transposes each matrix: the result shares this memory, and has the other layout.
  CompressedTensor transpose() const;

  /// Returns a tensor with these indices and `values`, which must have the current values' shape.
  CompressedTensor with_values(Tensor values) const;
  /// Always a copy.
  CompressedTensor to(Device device, Stream stream = nullptr) const;

 private:
  CompressedTensor() = default;

  Layout layout_ = Layout::csr;
  Tensor compressed_indices_;
  Tensor plain_indices_;
  Tensor values_;
  Shape shape_;
};

}  // namespace gradshard
