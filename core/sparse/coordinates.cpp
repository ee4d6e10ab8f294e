#include "core/sparse/coordinates.h"

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"

namespace gradshard::detail {
namespace {

void copy_matrix_elements(Context& context, const Tensor& from, const Tensor& to, IndexArray rows,
                          const Tensor& columns) {
  const bool is_into_matrix = to.rank() == 2;
  context.get_backend(to.device())
      .for_each_element(
          CopyMatrixElements{rows, make_index_array(columns), (is_into_matrix ? to : from).size(1),
                             from.raw(), to.mutable_raw(), static_cast<int>(size_of(to.dtype())),
                             is_into_matrix},
          columns.numel(), 1);
}

}  // namespace

CooTensor UncheckedFactory::make_coalesced(const Tensor& indices, Tensor values,
                                           const Shape& shape) {
  CooTensor result(indices.read_only(), std::move(values), shape);
  result.is_coalesced_ = true;
  return result;
}

void write_keys(Context& context, const CooTensor& tensor, std::int64_t* keys) {
  const Shape sizes = get_sparse_shape(tensor);
  const Tensor indices = context.make_contiguous(tensor.indices(), tensor.device());
  Backend& backend = context.get_backend(tensor.device());
  backend.for_each_element(FlattenIndices{make_index_array(indices), tensor.nnz(), sizes.rank(),
                                          make_axes(sizes), keys, backend.get_invalid_index()},
                           tensor.nnz(), 1);
  if (tensor.is_coalesced()) return;  // Already checked, so skip the GPU synchronization.
  if (const auto invalid = context.consume_invalid_index(tensor.device())) {
    throw_error("index {} at position {} is out of range for axis {} of shape {}", invalid->value,
                invalid->get_position(), invalid->get_label(), to_string(tensor.shape()));
  }
}

void check_indices(Context& context, const CooTensor& tensor) {
  if (!tensor.is_coalesced()) write_keys(context, tensor, nullptr);
}

Tensor compute_keys(Context& context, const CooTensor& tensor) {
  Tensor keys = context.allocate_tensor({tensor.nnz()}, DType::int64, tensor.device());
  write_keys(context, tensor, keys.mutable_data<std::int64_t>());
  return keys;
}

Tensor unflatten_keys(Context& context, const Tensor& keys, const Shape& sizes, DType dtype) {
  const Shape shape{sizes.rank(), keys.numel()};
  if (sizes.rank() == 1 && dtype == DType::int64) return keys.reshape(shape);
  Tensor indices = context.allocate_tensor(shape, dtype, keys.device());
  context.get_backend(keys.device())
      .for_each_element(UnflattenIndices{keys.data<std::int64_t>(), keys.numel(), sizes.rank(),
                                         make_axes(sizes), make_index_output(indices)},
                        keys.numel(), 1);
  return indices;
}

Tensor locate_elements(Context& context, const Tensor& keys, std::int64_t block_size,
                       const Shape& shape, const Shape& strides) {
  Tensor offsets =
      context.allocate_tensor({keys.numel() * block_size}, DType::int64, keys.device());
  context.get_backend(keys.device())
      .for_each_element(
          LocateElements{keys.data<std::int64_t>(), block_size, shape.rank(), make_axes(shape),
                         make_axes(strides), offsets.mutable_data<std::int64_t>()},
          keys.numel(), block_size);
  return offsets;
}

RowPlan plan_rows(Context& context, const PlanInput& input) {
  const Device device = input.ids.device();
  auto plans = make_plans(context, {&input, 1}, device, RowCountMode::on_host);
  if (plans.front().has_invalid_id) {
    if (const auto invalid = context.consume_invalid_index(device)) {
      throw_error("row {} at position {} is out of range for height {}", invalid->value,
                  invalid->get_position(), input.row_count);
    }
  }
  return std::move(plans.front());
}

CoalescedEntries merge_entries(Context& context, const Tensor& keys, std::int64_t key_limit,
                               const Tensor& values) {
  const RowPlan plan = plan_rows(context, {.ids = keys, .row_count = key_limit});
  const Tensor matrix = values.rank() == 2 ? values
                                           : context.make_contiguous(values, values.device())
                                                 .reshape({values.size(0), get_row_size(values)});
  const SumInput input{matrix};
  const Tensor sums = sum_segments(context, {&plan, 1}, {&input, 1}).front();
  return {plan.rows, sums.reshape(Shape{sums.size(0)}.joined(values.shape().from(1)))};
}

CoalescedEntries coalesce_entries(Context& context, const CooTensor& tensor) {
  const Tensor keys = compute_keys(context, tensor);
  if (tensor.is_coalesced())
    return {keys, context.make_contiguous(tensor.values(), tensor.device())};
  return merge_entries(context, keys, get_sparse_shape(tensor).numel(), tensor.values());
}

CooTensor make_coalesced_coo(Context& context, const CoalescedEntries& entries,
                             const CooTensor& prototype, DType index_type) {
  return UncheckedFactory::make_coalesced(
      unflatten_keys(context, entries.keys, get_sparse_shape(prototype), index_type),
      entries.values, prototype.shape());
}

Tensor scatter_matrix_elements(Context& context, const Tensor& elements, IndexArray rows,
                               const Tensor& columns, const Shape& shape) {
  Tensor matrix = context.allocate_zeroed_tensor(shape, elements.dtype(), elements.device());
  copy_matrix_elements(context, elements, matrix, rows, columns);
  return matrix;
}

Tensor gather_matrix_elements(Context& context, const Tensor& matrix, IndexArray rows,
                              const Tensor& columns) {
  Tensor elements = context.allocate_tensor({columns.numel()}, matrix.dtype(), matrix.device());
  copy_matrix_elements(context, matrix, elements, rows, columns);
  return elements;
}

}  // namespace gradshard::detail
