// Construction and conversion of COO tensors.

#include <gradshard/coo_tensor.h>

#include <algorithm>

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"

namespace gradshard {

using namespace detail;

namespace {

void check_coo_components(const Tensor& indices, const Tensor& values) {
  if (indices.rank() != 2 || !is_index_type(indices.dtype())) {
    throw_error("CooTensor: indices must be an int32 or int64 matrix, not {} {}",
                to_string(indices.dtype()), to_string(indices.shape()));
  }
  if (indices.size(1) > kMaxIdCount)
    throw_error("CooTensor: nnz={} exceeds the maximum of {}", indices.size(1), kMaxIdCount);
  check_numeric_dtype("CooTensor", values);
  if (indices.device() != values.device()) {
    throw_error("CooTensor: the indices are on {} and the values on {}",
                to_string(indices.device()), to_string(values.device()));
  }
}

int validate_sparse_dim(const Shape& shape, std::int64_t sparse_dim) {
  if (sparse_dim < 0 || sparse_dim > shape.rank()) {
    throw_error("CooTensor: shape {} cannot have {} sparse dimensions", to_string(shape),
                sparse_dim);
  }
  return static_cast<int>(sparse_dim);
}

}  // namespace

CooTensor::CooTensor() : CooTensor(zeros({0}, DType::float32)) {}

CooTensor::CooTensor(Tensor indices, Tensor values, const Shape& shape)
    : indices_(std::move(indices)), values_(std::move(values)), shape_(shape) {
  check_coo_components(indices_, values_);
  shape.first(validate_sparse_dim(shape, indices_.size(0))).numel();  // Throws if keys overflow.
  const Shape expected = Shape{nnz()}.joined(shape.from(sparse_dim()));
  if (values_.shape() != expected) {
    throw_error("CooTensor: {} entries in shape {} need values of shape {}, not {}", nnz(),
                to_string(shape), to_string(expected), to_string(values_.shape()));
  }
}

CooTensor::CooTensor(const Tensor& indices, const Tensor& values)
    : CooTensor(indices, values, smallest_shape(indices, values)) {}

Shape CooTensor::smallest_shape(const Tensor& indices, const Tensor& values,
                                const RunOptions& options) {
  check_coo_components(indices, values);
  if (values.rank() == 0) throw_error("CooTensor: values need an axis for the entries");
  const StreamScope scope(options);
  Context& context = scope.get_context();
  Shape shape;
  for (std::int64_t axis = 0; axis < indices.size(0); ++axis) {
    const std::int64_t max_index =
        find_max_index(context, context.make_contiguous(indices[axis], indices.device()));
    shape = shape.joined({std::min(max_index, INT64_MAX - 1) + 1});
  }
  shape = shape.joined(values.shape().from(1));
  check_indices(context, {indices, values, shape});
  return shape;
}

CooTensor CooTensor::zeros(const Shape& shape, DType dtype, Device device,
                           std::optional<int> sparse_dim) {
  const int sparse_axis_count = validate_sparse_dim(shape, sparse_dim.value_or(shape.rank()));
  return UncheckedFactory::make_coalesced(
      {nullptr, DType::int64, {sparse_axis_count, 0}, device, nullptr, false},
      {nullptr, dtype, Shape{0}.joined(shape.from(sparse_axis_count)), device, nullptr, true},
      shape);
}

CooTensor CooTensor::from_dense(const Tensor& dense, std::optional<int> sparse_dim,
                                const RunOptions& options) {
  CooTensor prototype = zeros(dense.shape(), dense.dtype(), dense.device(), sparse_dim);
  if (dense.numel() == 0) return prototype;
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const std::int64_t block_count = get_sparse_shape(prototype).numel();
  const Tensor blocks = context.make_contiguous(dense, dense.device())
                            .reshape(Shape{block_count}.joined(prototype.values().shape().from(1)));
  const Tensor flags = context.allocate_zeroed_tensor({block_count}, DType::int64, dense.device());
  context.get_backend(dense.device())
      .for_each_element(
          FlagDifferences{
              dense.dtype(), make_row_array(blocks), {}, flags.mutable_data<std::int64_t>(), 1},
          block_count, get_row_size(blocks));
  const Tensor keys = find_flagged(context, flags);
  return make_coalesced_coo(
      context, {keys, gather_rows(context, blocks, make_index_array(keys), keys.numel())},
      prototype, DType::int64);
}

CooTensor CooTensor::coalesce(const RunOptions& options) const {
  const StreamScope scope(options);
  Context& context = scope.get_context();
  if (is_coalesced_) return with_values(map_elements(context, Formula::copy, values_, 0));
  return make_coalesced_coo(context, coalesce_entries(context, *this), *this, indices_.dtype());
}

CooTensor CooTensor::with_values(Tensor values) const {
  CooTensor result(indices_, std::move(values), shape_);
  result.is_coalesced_ = is_coalesced_;
  return result;
}

Tensor CooTensor::to_dense(const RunOptions& options) const {
  const StreamScope scope(options);
  const auto [keys, values] = coalesce_entries(scope.get_context(), *this);
  return scatter_rows(scope.get_context(), values, make_index_array(keys),
                      get_sparse_shape(*this).numel())
      .reshape(shape_);
}

SelectedRows CooTensor::to_selected_rows(const RunOptions& options) const {
  if (shape_.rank() != 2 || sparse_dim() == 0) {
    throw_error(
        "to_selected_rows: expected a matrix with sparse rows, got shape {} with sparse_dim={}",
        to_string(shape_), sparse_dim());
  }
  const std::int64_t row_count = shape_[0];
  if (sparse_dim() == 1) return {indices_[0], values_, row_count};

  const StreamScope scope(options);
  Context& context = scope.get_context();
  const CooTensor coalesced = coalesce(context.get_run_options());
  const RowPlan plan = plan_rows(
      context, {.ids = coalesced.indices_[0], .row_count = row_count, .needs_inverse_index = true});
  return {unflatten_keys(context, plan.rows, {row_count}, indices_.dtype())[0],
          scatter_matrix_elements(context, coalesced.values_, plan.inverse, coalesced.indices_[1],
                                  {plan.rows.numel(), shape_[1]}),
          row_count};
}

CooTensor CooTensor::to(Device device, Stream stream) const {
  const CooTensor copy(indices_.to(device, stream), values_.to(device, stream), shape_);
  return is_coalesced_ ? UncheckedFactory::make_coalesced(copy.indices_, copy.values_, shape_)
                       : copy;
}

CooTensor CooTensor::transpose(int axis, int other_axis, const RunOptions& options) const {
  for (const int checked_axis : {axis, other_axis}) {
    if (!is_index_in_range(checked_axis, shape_.rank()))
      throw_error("transpose: shape {} has no axis {}", to_string(shape_), checked_axis);
  }
  const bool is_sparse = axis < sparse_dim();
  if (is_sparse != (other_axis < sparse_dim())) {
    throw_error("cannot swap axes {} and {}: one is sparse and one is dense", axis, other_axis);
  }
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const int axis_offset = 1 - sparse_dim();
  CooTensor result = *this;
  std::swap(result.shape_[axis], result.shape_[other_axis]);
  result.values_ = map_elements(
      context, Formula::copy,
      is_sparse ? values_ : values_.transpose(axis + axis_offset, other_axis + axis_offset), 0);
  if (!is_sparse || axis == other_axis) return result;

  result.indices_ = context.allocate_tensor(indices_.shape(), indices_.dtype(), device());
  result.is_coalesced_ = false;
  for (int from = 0; from < sparse_dim(); ++from) {
    const bool is_swapped = from == axis || from == other_axis;
    context.copy_tensor(indices_[from],
                        result.indices_[is_swapped ? axis + other_axis - from : from]);
  }
  return result;
}

CooTensor& CooTensor::transpose_in_place(int axis, int other_axis, const RunOptions& options) {
  return *this = transpose(axis, other_axis, options);
}

CooTensor& CooTensor::zero() {
  const CooTensor empty = zeros(shape_, dtype(), device(), sparse_dim());
  const Tensor no_indices(nullptr, indices_.dtype(), empty.indices_.shape(), device(), nullptr,
                          false);
  return *this = UncheckedFactory::make_coalesced(no_indices, empty.values_, shape_);
}

}  // namespace gradshard
