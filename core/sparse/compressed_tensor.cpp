#include <gradshard/compressed_tensor.h>

#include <algorithm>

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"
#include "core/sparse/splits.h"

namespace gradshard {

using namespace detail;

namespace {

/// Moves the compressed dimension to second last. The function is its own inverse.
Shape to_csr_shape(Shape shape, Layout layout) {
  if (layout == Layout::csc) std::swap(shape[shape.rank() - 2], shape[shape.rank() - 1]);
  return shape;
}

void check_matrix_shape(const Shape& shape) {
  if (shape.rank() < 2)
    throw_error("CompressedTensor: shape {} must have at least 2 axes", to_string(shape));
  shape.numel();  // Throws on a negative size or an overflow.
}

void check_component(const char* name, const Tensor& component, const Shape& shape, Device device) {
  if (component.shape() == shape && component.device() == device) return;
  throw_error("{} must have shape {} on {}, not {} on {}", name, to_string(shape),
              to_string(device), to_string(component.shape()), to_string(component.device()));
}

/// `splits` covers the concatenated rows of all batches.
void check_equal_batches(Context& context, const Tensor& splits, std::int64_t batch_count,
                         std::int64_t row_count) {
  if (batch_count < 2) return;
  const Tensor host_splits =
      context.make_contiguous(splits.strided({batch_count + 1}, {row_count}), Device::cpu());
  const auto* ends = host_splits.data<std::int64_t>();
  for (std::int64_t batch = 1; batch < batch_count; ++batch) {
    const std::int64_t entry_count = ends[batch + 1] - ends[batch];
    if (entry_count == ends[1]) continue;
    throw_error("nnz must be equal across a batch: matrix 0 has {}, matrix {} has {}", ends[1],
                batch, entry_count);
  }
}

}  // namespace

CompressedTensor::CompressedTensor(Layout layout, const Tensor& compressed_indices,
                                   const Tensor& plain_indices, Tensor values, const Shape& shape,
                                   const RunOptions& options)
    : layout_(layout), values_(std::move(values)), shape_(shape) {
  check_matrix_shape(shape);
  check_numeric_dtype("CompressedTensor", values_);
  const char* splits_name = layout == Layout::csr ? "crow_indices" : "ccol_indices";
  const char* plain_name = layout == Layout::csr ? "col_indices" : "row_indices";
  const DType index_type = compressed_indices.dtype();
  if (!is_index_type(index_type) || plain_indices.dtype() != index_type) {
    throw_error("{} and {} must both be int32 or both int64, not {} and {}", splits_name,
                plain_name, to_string(index_type), to_string(plain_indices.dtype()));
  }
  const Shape batch = shape.first(batch_dim());
  const Shape sizes = to_csr_shape(shape, layout).from(batch_dim());
  const std::int64_t entry_count =
      plain_indices.rank() > 0 ? plain_indices.size(plain_indices.rank() - 1) : 0;
  check_component(splits_name, compressed_indices,
                  batch.joined({std::min(sizes[0], INT64_MAX - 1) + 1}), device());
  check_component(plain_name, plain_indices, batch.joined({entry_count}), device());
  check_component("values", values_, plain_indices.shape(), device());
  check_id_list(compressed_indices);
  check_id_list(plain_indices);

  const StreamScope scope(options);
  Context& context = scope.get_context();
  compressed_indices_ = copy_indices(context, compressed_indices, index_type).read_only();
  plain_indices_ = copy_indices(context, plain_indices, index_type).read_only();
  check_splits(context, splits_name, compressed_indices_, entry_count);
  const Tensor rows = expand_splits(context, compressed_indices_, entry_count);
  check_ascending(context, plain_name, plain_indices_, sizes[1], rows.data<std::int64_t>());
}

CompressedTensor CompressedTensor::from_coo(const CooTensor& tensor, Layout layout,
                                            const RunOptions& options) {
  const Shape& shape = tensor.shape();
  check_matrix_shape(shape);
  if (tensor.dense_dim() > 0)
    throw_error("from_coo: dense_dim must be 0, not {}", tensor.dense_dim());
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const RunOptions nested_options = context.get_run_options();
  const int batch_dim = shape.rank() - 2;
  if (layout == Layout::csc) {
    check_indices(context, tensor);  // Before transposing, so that errors name the caller's axis.
    return from_coo(tensor.transpose(batch_dim, batch_dim + 1, nested_options), Layout::csr,
                    nested_options)
        .transpose();
  }

  const Shape batch = shape.first(batch_dim);
  const std::int64_t batch_count = batch.numel();
  const std::int64_t row_count = shape[batch_dim];
  const auto [keys, values] = coalesce_entries(context, tensor);
  const Tensor stacked =
      unflatten_keys(context, keys, {batch_count * row_count, shape[batch_dim + 1]}, DType::int64);
  const Tensor splits =
      compute_row_splits(context, stacked[0], batch_count * row_count, DType::int64);
  check_equal_batches(context, splits, batch_count, row_count);

  const DType index_type = tensor.indices().dtype();
  const Shape entry_shape = batch.joined({batch_count > 0 ? keys.numel() / batch_count : 0});
  const Tensor batch_splits =
      context.allocate_tensor(batch.joined({row_count + 1}), index_type, tensor.device());
  context.get_backend(tensor.device())
      .for_each_element(CopyIndices{make_index_array(splits), make_index_output(batch_splits),
                                    row_count, row_count + 1, true},
                        batch_count, row_count + 1);
  CompressedTensor result;
  result.compressed_indices_ = batch_splits.read_only();
  result.plain_indices_ =
      copy_indices(context, stacked[1], index_type).reshape(entry_shape).read_only();
  result.values_ =
      (tensor.is_coalesced() ? map_elements(context, Formula::copy, values, 0) : values)
          .reshape(entry_shape);
  result.shape_ = shape;
  return result;
}

CompressedTensor CompressedTensor::from_dense(const Tensor& dense, Layout layout,
                                              const RunOptions& options) {
  const StreamScope scope(options);
  const RunOptions nested_options = scope.get_context().get_run_options();
  return from_coo(CooTensor::from_dense(dense, {}, nested_options), layout, nested_options);
}

CooTensor CompressedTensor::to_coo(const RunOptions& options) const {
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const std::int64_t entry_count = values_.numel();
  const Shape leading = to_csr_shape(shape_, layout_).first(batch_dim() + 1);
  const DType index_type = plain_indices_.dtype();
  const Tensor leading_indices = unflatten_keys(
      context, expand_splits(context, compressed_indices_, nnz()), leading, index_type);
  const Tensor plain = plain_indices_.reshape({1, entry_count});
  const Tensor indices = concatenate_rows(context, leading_indices, plain);
  const Tensor values = context.make_contiguous(values_, device()).reshape({entry_count});
  if (layout_ == Layout::csr) return UncheckedFactory::make_coalesced(indices, values, shape_);

  context.copy_tensor(plain[0], indices[batch_dim()]);
  context.copy_tensor(leading_indices[batch_dim()], indices[batch_dim() + 1]);
  return {indices, values, shape_};
}

Tensor CompressedTensor::to_dense(const RunOptions& options) const {
  const StreamScope scope(options);
  return to_coo(scope.get_context().get_run_options())
      .to_dense(scope.get_context().get_run_options());
}

CompressedTensor CompressedTensor::to_layout(Layout layout, const RunOptions& options) const {
  if (layout == layout_) return *this;
  const StreamScope scope(options);
  return from_coo(to_coo(scope.get_context().get_run_options()), layout,
                  scope.get_context().get_run_options());
}

CompressedTensor CompressedTensor::transpose() const {
  CompressedTensor result = *this;
  result.layout_ = layout_ == Layout::csr ? Layout::csc : Layout::csr;
  result.shape_ = to_csr_shape(shape_, Layout::csc);
  return result;
}

CompressedTensor CompressedTensor::with_values(Tensor values) const {
  check_numeric_dtype("CompressedTensor", values);
  check_component("values", values, values_.shape(), device());
  CompressedTensor result = *this;
  result.values_ = std::move(values);
  return result;
}

CompressedTensor CompressedTensor::to(Device device, Stream stream) const {
  CompressedTensor result = *this;
  result.compressed_indices_ = compressed_indices_.to(device, stream).read_only();
  result.plain_indices_ = plain_indices_.to(device, stream).read_only();
  result.values_ = values_.to(device, stream);
  return result;
}

}  // namespace gradshard
