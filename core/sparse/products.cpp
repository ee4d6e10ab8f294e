// Matrix products. Each converts its sparse matrix to a format that the back end accepts.

#include <gradshard/operations.h>

#include <algorithm>

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"
#include "core/sparse/splits.h"

namespace gradshard {

using namespace detail;

namespace {

/// Contiguous vectors.
struct SparseMatrixArrays {
  Tensor rows;
  Tensor columns;
  Tensor values;
  bool has_row_ids = false;  ///< Whether `rows` has each entry's row, or the rows' splits.
};

void check_product_operands(const Shape& sparse, const Tensor& values, const Tensor& dense) {
  check_float_dtype("matrix product", values);
  check_dtype_and_device("matrix product", values, dense);
  const int batch_dim = sparse.rank() - 2;
  const bool has_batches =
      dense.rank() == sparse.rank() && dense.shape().first(batch_dim) == sparse.first(batch_dim);
  if ((dense.rank() != 2 && !has_batches) ||
      dense.size(dense.rank() - 2) != sparse[batch_dim + 1]) {
    throw_error("cannot multiply shape {} by shape {}", to_string(sparse),
                to_string(dense.shape()));
  }
}

void check_product_operands(const CooTensor& sparse, const Tensor& dense) {
  if (sparse.sparse_dim() != 2 || sparse.dense_dim() != 0) {
    throw_error("matrix product: expected sparse_dim=2 and dense_dim=0, got {} and {}",
                sparse.sparse_dim(), sparse.dense_dim());
  }
  check_product_operands(sparse.shape(), sparse.values(), dense);
}

bool is_aligned(const Tensor& array) {
  return array.device().is_cpu() || reinterpret_cast<std::uintptr_t>(array.raw()) % 16 == 0;
}

Tensor ensure_aligned(Context& context, const Tensor& array) {
  return is_aligned(array) ? array : map_elements(context, Formula::copy, array, 0);
}

/// Returns `dense` itself if the back end can read it in place, or else a copy.
Tensor ensure_kernel_layout(Context& context, const Tensor& dense) {
  const Tensor rows = ensure_contiguous_rows(context, dense, dense.device());
  return rows.strides()[0] >= rows.size(1) ? rows : context.make_contiguous(rows, rows.device());
}

void multiply_into(Context& context, SparseMatrixArrays arrays, const Tensor& dense,
                   const Tensor& out) {
  Backend& backend = context.get_backend(out.device());
  if (arrays.values.numel() == 0 || out.numel() == 0)
    return backend.zero_bytes(out.mutable_raw(), out.bytes());
  DType index_type = arrays.columns.dtype();
  if (out.device().is_cuda()) {
    if (!arrays.has_row_ids)
      arrays.rows = expand_splits(context, arrays.rows, arrays.values.numel());
    arrays.has_row_ids = true;
    index_type = std::max(out.size(0), dense.size(0)) > INT32_MAX ? DType::int64 : DType::int32;
  }
  for (Tensor* indices : {&arrays.rows, &arrays.columns}) {
    *indices = indices->dtype() == index_type ? ensure_aligned(context, *indices)
                                              : copy_indices(context, *indices, index_type);
  }
  const Tensor values = ensure_aligned(context, arrays.values);
  const Tensor dense_operand = ensure_aligned(context, dense);
  const Tensor product = ensure_aligned(context, out);
  backend.multiply_matrices(
      {.dtype = out.dtype(),
       .row_count = out.size(0),
       .inner_size = dense_operand.size(0),
       .column_count = out.size(1),
       .entry_count = values.numel(),
       .splits = arrays.has_row_ids ? IndexArray() : make_index_array(arrays.rows),
       .row_ids = arrays.has_row_ids ? make_index_array(arrays.rows) : IndexArray(),
       .columns = make_index_array(arrays.columns),
       .values = values.raw(),
       .dense = dense_operand.raw(),
       .dense_stride = std::max(dense_operand.strides()[0], dense_operand.size(1)),
       .out = product.mutable_raw()});
  if (!is_aligned(out)) context.copy_tensor(product, out);
}

/// The CPU kernel accepts entries in any order. cuSPARSE requires them coalesced.
CooTensor prepare_entries(Context& context, const CooTensor& matrix) {
  if (matrix.device().is_cuda() && !matrix.is_coalesced())
    return matrix.coalesce(context.get_run_options());
  check_indices(context, matrix);
  return matrix;
}

/// `rows` has each entry's row, below `row_count`. It is ascending if `sparse` is coalesced.
Tensor multiply_entries(Context& context, const CooTensor& sparse, const Tensor& rows,
                        std::int64_t row_count, const Tensor& dense) {
  const Device device = sparse.device();
  SparseMatrixArrays arrays{context.make_contiguous(rows, device),
                            context.make_contiguous(sparse.indices()[1], device),
                            context.make_contiguous(sparse.values(), device), true};
  // Sorting the entries costs less than random access to wide rows.
  constexpr std::int64_t kWideRowBytes = 192;
  const bool should_sort =
      !sparse.is_coalesced() && dense.size(1) * size_of(dense.dtype()) >= kWideRowBytes;
  if (should_sort) {
    const RowPlan plan = plan_rows(context, {.ids = arrays.rows, .row_count = row_count});
    for (Tensor* array : {&arrays.rows, &arrays.columns, &arrays.values}) {
      *array = gather_rows(context, *array, {plan.segments.order, false}, sparse.nnz());
    }
  }
  if (device.is_cpu() && (should_sort || sparse.is_coalesced())) {
    arrays.rows = compute_row_splits(context, arrays.rows, row_count, arrays.columns.dtype());
    arrays.has_row_ids = false;
  }
  Tensor out = context.allocate_tensor({row_count, dense.size(1)}, dense.dtype(), device);
  multiply_into(context, arrays, ensure_kernel_layout(context, dense), out);
  return out;
}

Tensor broadcast_to_shape(const Tensor& tensor, const Shape& shape) {
  Shape strides = shape;
  bool is_broadcastable = tensor.rank() <= shape.rank();
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const int source_axis = axis - (shape.rank() - tensor.rank());
    const bool is_repeated = source_axis < 0 || tensor.shape()[source_axis] == 1;
    is_broadcastable &= is_repeated || tensor.shape()[source_axis] == shape[axis];
    strides[axis] = is_repeated ? 0 : tensor.strides()[source_axis];
  }
  if (!is_broadcastable)
    throw_error("addmm: cannot broadcast addend shape {} to product shape {}",
                to_string(tensor.shape()), to_string(shape));
  return tensor.strided(shape, strides);
}

template <class Sparse>
Tensor add_product(const Tensor& addend, const Sparse& sparse, const Tensor& dense,
                   const Factors& factors, const RunOptions& options) {
  check_dtype_and_device("addmm", addend, dense);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  Tensor product = mm(sparse, dense, context.get_run_options());
  const Tensor broadcast_addend = broadcast_to_shape(addend, product.shape());
  if (factors.beta == 0) {
    compute_elements(context, Formula::scale, product, product, product, factors.alpha);
  } else {
    compute_elements(context, Formula::weighted_sum, product,
                     context.make_contiguous(broadcast_addend, dense.device()), product,
                     factors.beta, factors.alpha);
  }
  return product;
}

}  // namespace

Tensor mm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options) {
  check_product_operands(sparse, dense);
  const StreamScope scope(options);
  const CooTensor entries = prepare_entries(scope.get_context(), sparse);
  return multiply_entries(scope.get_context(), entries, entries.indices()[0], sparse.shape()[0],
                          dense);
}

Tensor mm(const CompressedTensor& sparse, const Tensor& dense, const RunOptions& options) {
  check_product_operands(sparse.shape(), sparse.values(), dense);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const Device device = dense.device();
  const int batch_dim = sparse.batch_dim();
  const std::int64_t batch_count = sparse.shape().first(batch_dim).numel();
  const std::int64_t row_count = sparse.shape()[batch_dim];
  const std::int64_t column_count = dense.size(dense.rank() - 1);
  const auto flatten_batches = [&](const Tensor& array) {
    return context.make_contiguous(array, device)
        .reshape(Shape{batch_count}.joined(array.shape().from(batch_dim)));
  };

  const CompressedTensor csr = sparse.to_layout(Layout::csr, context.get_run_options());
  const Tensor splits = flatten_batches(csr.compressed_indices());
  const Tensor columns = flatten_batches(csr.plain_indices());
  const Tensor values = flatten_batches(csr.values());
  const Tensor dense_operands =
      dense.rank() == 2 ? ensure_kernel_layout(context, dense) : flatten_batches(dense);
  const Tensor out =
      context.allocate_tensor({batch_count, row_count, column_count}, dense.dtype(), device);
  for (std::int64_t batch = 0; batch < batch_count; ++batch) {
    multiply_into(context, {splits[batch], columns[batch], values[batch]},
                  dense.rank() == 2 ? dense_operands : dense_operands[batch], out[batch]);
  }
  return out.reshape(sparse.shape().first(batch_dim + 1).joined({column_count}));
}

Tensor addmm(const Tensor& addend, const CooTensor& sparse, const Tensor& dense,
             const Factors& factors, const RunOptions& options) {
  return add_product(addend, sparse, dense, factors, options);
}

Tensor addmm(const Tensor& addend, const CompressedTensor& sparse, const Tensor& dense,
             const Factors& factors, const RunOptions& options) {
  return add_product(addend, sparse, dense, factors, options);
}

CooTensor hsmm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options) {
  check_product_operands(sparse, dense);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const CooTensor entries = prepare_entries(context, sparse);
  const std::int64_t row_count = sparse.shape()[0];
  const RowPlan plan = plan_rows(
      context, {.ids = entries.indices()[0], .row_count = row_count, .needs_inverse_index = true});
  const Tensor compact_rows(plan.inverse.data, DType::int32, {entries.nnz()}, sparse.device(),
                            nullptr, false);
  return UncheckedFactory::make_coalesced(
      unflatten_keys(context, plan.rows, {row_count}, sparse.indices().dtype()),
      multiply_entries(context, entries, compact_rows, plan.rows.numel(), dense),
      {row_count, dense.size(1)});
}

CooTensor smm(const CooTensor& sparse, const Tensor& dense, const RunOptions& options) {
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const CooTensor rows = hsmm(sparse, dense, context.get_run_options());
  const CooTensor prototype = CooTensor::zeros(rows.shape(), rows.dtype());
  const Tensor keys = locate_elements(context, compute_keys(context, rows), dense.size(1),
                                      {rows.shape().numel()}, {1});
  return make_coalesced_coo(context, {keys, rows.values().reshape(keys.shape())}, prototype,
                            sparse.indices().dtype());
}

CooTensor saddmm(const CooTensor& addend, const CooTensor& sparse, const Tensor& dense,
                 const Factors& factors, const RunOptions& options) {
  const StreamScope scope(options);
  const RunOptions nested_options = scope.get_context().get_run_options();
  const CooTensor scaled =
      factors.beta == 0 ? CooTensor(addend).zero() : addend.multiply(factors.beta, nested_options);
  return scaled.add(
      smm(sparse, dense, nested_options).multiply_in_place(factors.alpha, nested_options),
      nested_options);
}

}  // namespace gradshard
