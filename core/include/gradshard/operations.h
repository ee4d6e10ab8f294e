#pragma once

#include <gradshard/compressed_tensor.h>
#include <gradshard/coo_tensor.h>
#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <cstdint>
#include <optional>

// Operations on a sparse tensor and a dense one. Both have the same dtype and device, and the dense
// one may have any strides.

namespace gradshard {

/// `dense + alpha * sparse`.
Tensor add(const Tensor& dense, const CooTensor& sparse, double alpha = 1,
           const RunOptions& options = {});
/// The cost depends on the number of entries, not on the size of `dense`.
void add_in_place(const Tensor& dense, const CooTensor& sparse, double alpha = 1,
                  const RunOptions& options = {});

/// Returns the values of `dense` at the indices of `mask`, keeping duplicates and order. The values
/// of `mask` may have any dtype.
CooTensor sparse_mask(const Tensor& dense, const CooTensor& mask, const RunOptions& options = {});
CompressedTensor sparse_mask(const Tensor& dense, const CompressedTensor& mask,
                             const RunOptions& options = {});

/// Adds `values[i]` to row `indices[i]` of zeros. `first_dim` defaults to the maximum index plus 1.
Tensor sparse_to_dense(const Tensor& indices, const Tensor& values,
                       std::optional<std::int64_t> first_dim = {}, const RunOptions& options = {});
/// Uses the first dimension of `like`.
Tensor sparse_to_dense_like(const Tensor& indices, const Tensor& values, const Tensor& like,
                            const RunOptions& options = {});

/// A tensor's shape and dtype.
struct TensorType {
  /// A size that depends on the data.
  static constexpr std::int64_t kUnknown = -1;

  Shape shape;
  DType dtype = DType::float32;

  bool operator==(const TensorType&) const = default;
};

/// Infers the result type of `sparse_to_dense`, and throws its shape and dtype errors.
TensorType sparse_to_dense_type(const TensorType& indices, const TensorType& values,
                                std::optional<std::int64_t> first_dim = {});

// Products of a sparse matrix and a dense one, for floating-point values. Results are bitwise
// identical across runs.

/// For `beta * addend + alpha * product`. With a beta of 0, the addend's values are not read.
struct Factors {
  double beta = 1;
  double alpha = 1;
};

Tensor mm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options = {});
/// For a batch, `dense` has the same batch dimensions or none.
Tensor mm(const CompressedTensor& sparse, const Tensor& dense, const RunOptions& options = {});

/// The addend is broadcast to the product's shape.
Tensor addmm(const Tensor& addend, const CooTensor& sparse, const Tensor& dense,
             const Factors& factors = {}, const RunOptions& options = {});
Tensor addmm(const Tensor& addend, const CompressedTensor& sparse, const Tensor& dense,
             const Factors& factors = {}, const RunOptions& options = {});

/// The product's rows where `sparse` has entries: coalesced, with one sparse and one dense
/// dimension.
CooTensor hsmm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options = {});
/// Like `hsmm`, with two sparse dimensions.
CooTensor smm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options = {});
CooTensor saddmm(const CooTensor& addend, const CooTensor& sparse, const Tensor& dense,
                 const Factors& factors = {}, const RunOptions& options = {});

}  // namespace gradshard
