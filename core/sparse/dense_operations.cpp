// Scattering a sparse tensor's entries into a dense tensor, and gathering them from it.

#include <gradshard/operations.h>

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"

namespace gradshard {

using namespace detail;

namespace {

void check_dense_operand(const char* operation, const Tensor& dense, const CooTensor& sparse) {
  check_numeric_dtype(operation, dense);
  if (dense.shape() == sparse.shape() && dense.device() == sparse.device()) return;
  throw_error("{}: the dense tensor has shape {} on {}, the sparse one {} on {}", operation,
              to_string(dense.shape()), to_string(dense.device()), to_string(sparse.shape()),
              to_string(sparse.device()));
}

/// The blocks of a dense tensor at some keys, as a grid for `ComputeElementwise`. In a strided
/// tensor each element is a separate row.
struct BlockGrid {
  BlockGrid(Context& context, const Tensor& dense, const Tensor& keys, std::int64_t block_size)
      : row_indices(keys), column_count(block_size) {
    if (!dense.is_contiguous()) {
      row_indices = locate_elements(context, keys, block_size, dense.shape(), dense.strides());
      column_count = 1;
    }
    rows = {dense.raw(), column_count, make_index_array(row_indices)};
  }

  /// The same grid over a contiguous array of the blocks.
  RowArray make_contiguous_grid(const Tensor& values) const { return {values.raw(), column_count}; }

  Tensor row_indices;
  std::int64_t column_count;
  RowArray rows;
};

}  // namespace

Tensor add(const Tensor& dense, const CooTensor& sparse, double alpha, const RunOptions& options) {
  check_dense_operand("add", dense, sparse);
  const StreamScope scope(options);
  Tensor sum = map_elements(scope.get_context(), Formula::copy, dense, 0);
  add_in_place(sum, sparse, alpha, scope.get_context().get_run_options());
  return sum;
}

void add_in_place(const Tensor& dense, const CooTensor& sparse, double alpha,
                  const RunOptions& options) {
  check_dense_operand("add", dense, sparse);
  check_dtype_and_device("add", dense, sparse.values());
  check_scalar_factor(dense.dtype(), alpha);
  check_writable(dense);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const auto [keys, values] = coalesce_entries(context, sparse);
  const BlockGrid blocks(context, dense, keys, get_row_size(values));
  context.get_backend(dense.device())
      .for_each_element(
          ComputeElementwise{Formula::weighted_sum, dense.dtype(), blocks.rows, blocks.rows,
                             blocks.make_contiguous_grid(values), 1, alpha},
          blocks.row_indices.numel(), blocks.column_count);
}

CooTensor sparse_mask(const Tensor& dense, const CooTensor& mask, const RunOptions& options) {
  check_dense_operand("sparse_mask", dense, mask);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const Tensor values =
      context.allocate_tensor(mask.values().shape(), dense.dtype(), dense.device());
  const BlockGrid blocks(context, dense, compute_keys(context, mask), get_row_size(values));
  context.get_backend(dense.device())
      .for_each_element(
          ComputeElementwise{Formula::copy, dense.dtype(), blocks.make_contiguous_grid(values),
                             blocks.rows, blocks.rows, 0, 0},
          blocks.row_indices.numel(), blocks.column_count);
  return mask.with_values(values);
}

CompressedTensor sparse_mask(const Tensor& dense, const CompressedTensor& mask,
                             const RunOptions& options) {
  const StreamScope scope(options);
  const RunOptions nested_options = scope.get_context().get_run_options();
  const Tensor values = sparse_mask(dense, mask.to_coo(nested_options), nested_options).values();
  return mask.with_values(values.reshape(mask.values().shape()));
}

TensorType sparse_to_dense_type(const TensorType& indices, const TensorType& values,
                                std::optional<std::int64_t> first_dim) {
  if (indices.shape.rank() != 1 || !is_index_type(indices.dtype)) {
    throw_error("sparse_to_dense: indices must be an int32 or int64 vector, not {} {}",
                to_string(indices.dtype), to_string(indices.shape));
  }
  const auto may_be_equal = [](std::int64_t first, std::int64_t second) {
    return first == second || first == TensorType::kUnknown || second == TensorType::kUnknown;
  };
  if (values.shape.rank() == 0 || !may_be_equal(values.shape[0], indices.shape[0])) {
    throw_error("sparse_to_dense: {} indices do not match values of shape {}", indices.shape[0],
                to_string(values.shape));
  }
  check_numeric_dtype("sparse_to_dense", Tensor::empty({0}, values.dtype));
  if (first_dim && *first_dim < 0)
    throw_error("sparse_to_dense: first_dim must be non-negative, not {}", *first_dim);
  return {Shape{first_dim.value_or(TensorType::kUnknown)}.joined(values.shape.from(1)),
          values.dtype};
}

Tensor sparse_to_dense(const Tensor& indices, const Tensor& values,
                       std::optional<std::int64_t> first_dim, const RunOptions& options) {
  Shape shape = sparse_to_dense_type({indices.shape(), indices.dtype()},
                                     {values.shape(), values.dtype()}, first_dim)
                    .shape;
  const StreamScope scope(options);
  const RunOptions nested_options = scope.get_context().get_run_options();
  const Tensor matrix = indices.strided({1, indices.numel()}, {0, indices.strides()[0]});
  if (!first_dim) shape = CooTensor::smallest_shape(matrix, values, nested_options);
  return CooTensor(matrix, values, shape).to_dense(nested_options);
}

Tensor sparse_to_dense_like(const Tensor& indices, const Tensor& values, const Tensor& like,
                            const RunOptions& options) {
  return sparse_to_dense(indices, values, like.size(0), options);
}

}  // namespace gradshard
