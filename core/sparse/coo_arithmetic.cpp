// Arithmetic on coordinate tensors.

#include <gradshard/coo_tensor.h>

#include <array>
#include <bit>
#include <cmath>

#include "core/base/throw_error.h"
#include "core/sparse/arrays.h"
#include "core/sparse/coordinates.h"

namespace gradshard {

using namespace detail;

namespace {

bool have_same_shape(const CooTensor& a, const CooTensor& b) {
  return a.shape() == b.shape() && a.sparse_dim() == b.sparse_dim();
}

void check_operands(const char* operation, const CooTensor& a, const CooTensor& b) {
  check_dtype_and_device(operation, a.values(), b.values());
  if (have_same_shape(a, b)) return;
  throw_error("{}: shape mismatch: {} with sparse_dim={} and {} with sparse_dim={}", operation,
              to_string(a.shape()), a.sparse_dim(), to_string(b.shape()), b.sparse_dim());
}

DType get_common_index_type(const CooTensor& a, const CooTensor& b) {
  return a.indices().dtype() == b.indices().dtype() ? a.indices().dtype() : DType::int64;
}

Tensor concatenate_indices(Context& context, const CooTensor& a, const CooTensor& b) {
  const DType dtype = get_common_index_type(a, b);
  Tensor joined = context.allocate_tensor({a.sparse_dim(), a.nnz() + b.nnz()}, dtype, a.device());
  std::int64_t first = 0;
  for (const CooTensor* operand : {&a, &b}) {
    check_indices(context, *operand);
    const Tensor indices = operand->indices().dtype() == dtype
                               ? operand->indices()
                               : copy_indices(context, operand->indices(), dtype);
    for (int axis = 0; axis < a.sparse_dim(); ++axis) {
      context.copy_tensor(indices[axis], joined[axis].slice(first, first + operand->nnz()));
    }
    first += operand->nnz();
  }
  return joined;
}

CooTensor compute_signed_sum(const char* operation, const CooTensor& a, double sign,
                             const CooTensor& b, const RunOptions& options) {
  check_operands(operation, a, b);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const Tensor values = concatenate_rows(context, a.values(), b.values());
  const Tensor second = values.slice(a.nnz(), values.size(0));
  if (sign != 1) compute_elements(context, Formula::scale, second, second, second, sign);

  const std::int64_t key_limit = get_sparse_shape(a).numel();
  const bool should_merge = (a.is_coalesced() && b.is_coalesced()) || values.size(0) > key_limit;
  if (!should_merge) return {concatenate_indices(context, a, b), values, a.shape()};
  const Tensor keys = context.allocate_tensor({values.size(0)}, DType::int64, a.device());
  write_keys(context, a, keys.mutable_data<std::int64_t>());
  write_keys(context, b, keys.mutable_data<std::int64_t>() + a.nnz());
  return make_coalesced_coo(context, merge_entries(context, keys, key_limit, values), a,
                            get_common_index_type(a, b));
}

CooTensor apply_to_entries(const CooTensor& tensor, Formula formula, double a,
                           const RunOptions& options) {
  const StreamScope scope(options);
  return tensor.with_values(map_elements(scope.get_context(), formula, tensor.values(), a));
}

void apply_in_place(const Tensor& values, Formula formula, double a, const RunOptions& options) {
  check_writable(values);
  const StreamScope scope(options);
  const Tensor dense = scope.get_context().make_contiguous(values, values.device());
  compute_elements(scope.get_context(), formula, dense, dense, dense, a);
  if (dense.raw() != values.raw()) scope.get_context().copy_tensor(dense, values);
}

CooTensor coalesce_and_apply(const CooTensor& tensor, Formula formula, double a,
                             const RunOptions& options) {
  const StreamScope scope(options);
  CooTensor result = tensor.coalesce(scope.get_context().get_run_options());
  apply_in_place(result.values(), formula, a, scope.get_context().get_run_options());
  return result;
}

void check_clipping(const CooTensor& tensor, double limit) {
  check_float_dtype("clipping", tensor.values());
  if (std::isnan(limit) || limit < 0)
    throw_error("clipping: limit must be non-negative, not {}", limit);
}

/// Uses the same reduction tree as a merge.
Tensor sum_all_rows(Context& context, const Tensor& matrix) {
  const std::array<std::int32_t, 2> ends{0, static_cast<std::int32_t>(matrix.size(0))};
  return sum_row_ranges(context, matrix, context.make_contiguous(ends, matrix.device()));
}

}  // namespace

CooTensor CooTensor::add(const CooTensor& other, const RunOptions& options) const {
  return compute_signed_sum("add", *this, 1, other, options);
}

CooTensor CooTensor::subtract(const CooTensor& other, const RunOptions& options) const {
  return compute_signed_sum("subtract", *this, -1, other, options);
}

CooTensor CooTensor::multiply(const CooTensor& other, const RunOptions& options) const {
  check_operands("multiply", *this, other);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  Backend& backend = context.get_backend(device());
  const CoalescedEntries a = coalesce_entries(context, *this);
  const CoalescedEntries b = coalesce_entries(context, other);

  const std::int64_t size = b.keys.numel() > 0 ? a.keys.numel() : 0;
  const std::int64_t run_length = device().is_cuda() ? 1 : 1024;
  const Tensor match_positions = context.allocate_tensor({size}, DType::int64, device());
  const Tensor flags = context.allocate_tensor({size}, DType::int64, device());
  backend.for_each_element(
      FindKeys{a.keys.data<std::int64_t>(), size, b.keys.data<std::int64_t>(), b.keys.numel(),
               run_length, match_positions.mutable_data<std::int64_t>(),
               flags.mutable_data<std::int64_t>()},
      (size + run_length - 1) / run_length, 1);
  const Tensor positions_in_a = find_flagged(context, flags);
  const std::int64_t count = positions_in_a.numel();
  const Tensor positions_in_b =
      gather_rows(context, match_positions, make_index_array(positions_in_a), count);

  const Tensor products =
      context.allocate_tensor(Shape{count}.joined(values_.shape().from(1)), dtype(), device());
  backend.for_each_element(
      ComputeElementwise{Formula::product, dtype(), make_row_array(products),
                         make_row_array(a.values, make_index_array(positions_in_a)),
                         make_row_array(b.values, make_index_array(positions_in_b)), 0, 0},
      count, get_row_size(products));
  const DType index_type = get_common_index_type(*this, other);
  if (!is_coalesced_ || index_type != indices_.dtype()) {
    return make_coalesced_coo(
        context, {gather_rows(context, a.keys, make_index_array(positions_in_a), count), products},
        *this, index_type);
  }
  // Gathering the coordinates is faster than unflattening the keys.
  const Tensor indices = context.allocate_tensor({sparse_dim(), count}, index_type, device());
  for (int axis = 0; axis < sparse_dim(); ++axis) {
    const RowArray from = make_row_array(indices_[axis], make_index_array(positions_in_a));
    backend.for_each_element(ComputeElementwise{Formula::copy, index_type,
                                                make_row_array(indices[axis]), from, from, 0, 0},
                             count, 1);
  }
  return UncheckedFactory::make_coalesced(indices, products, shape_);
}

CooTensor CooTensor::multiply(double factor, const RunOptions& options) const {
  return apply_to_entries(*this, Formula::scale, factor, options);
}

CooTensor CooTensor::divide(double divisor, const RunOptions& options) const {
  check_float_dtype("divide", values_);
  return apply_to_entries(*this, Formula::divide, divisor, options);
}

CooTensor CooTensor::pow(double exponent, const RunOptions& options) const {
  if (exponent == 0) throw_error("pow: an exponent of 0 would make a sparse tensor dense");
  if (exponent < 0) check_float_dtype("pow with a negative exponent", values_);
  return coalesce_and_apply(*this, exponent == 2 ? Formula::product : Formula::power, exponent,
                            options);
}

CooTensor& CooTensor::add_in_place(const CooTensor& other, const RunOptions& options) {
  return *this = add(other, options);
}

CooTensor& CooTensor::subtract_in_place(const CooTensor& other, const RunOptions& options) {
  return *this = subtract(other, options);
}

CooTensor& CooTensor::multiply_in_place(const CooTensor& other, const RunOptions& options) {
  return *this = multiply(other, options);
}

CooTensor& CooTensor::multiply_in_place(double factor, const RunOptions& options) {
  apply_in_place(values_, Formula::scale, factor, options);
  return *this;
}

CooTensor& CooTensor::divide_in_place(double divisor, const RunOptions& options) {
  check_float_dtype("divide", values_);
  apply_in_place(values_, Formula::divide, divisor, options);
  return *this;
}

double CooTensor::norm(double p, const RunOptions& options) const {
  check_float_dtype("norm", values_);
  if (std::isnan(p) || p <= 0) throw_error("norm: p must be above 0, not {}", p);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const Tensor values = coalesce_entries(context, *this).values;
  if (values.numel() == 0) return 0;
  const Tensor powers =
      context.allocate_tensor({values.size(0), get_row_size(values)}, DType::float64, device());
  context.get_backend(device()).for_each_element(
      ComputeAbsPowers{values.raw(), dtype() == DType::float64, std::isinf(p) ? 1 : p,
                       powers.mutable_data<double>()},
      values.numel(), 1);
  if (std::isinf(p)) {
    // Non-negative floats are ordered like their bit patterns.
    const Tensor bits(powers.raw(), DType::int64, {powers.numel()}, device(), nullptr, false);
    return std::bit_cast<double>(find_max_index(context, bits));
  }
  const Tensor total =
      sum_all_rows(context, sum_all_rows(context, powers).reshape({get_row_size(values), 1}));
  const double sum = *context.make_contiguous(total, Device::cpu()).data<double>();
  return p == 2 ? std::sqrt(sum) : std::pow(sum, 1 / p);
}

CooTensor CooTensor::clip_norm(double limit, const RunOptions& options) const {
  check_clipping(*this, limit);
  const StreamScope scope(options);
  const RunOptions nested_options = scope.get_context().get_run_options();
  CooTensor result = coalesce(nested_options);
  const double euclidean_norm = result.norm(2, nested_options);
  if (!std::isfinite(euclidean_norm))
    throw_error("clip_norm: the norm must be finite, not {}", euclidean_norm);
  if (euclidean_norm > limit) result.multiply_in_place(limit / euclidean_norm, nested_options);
  return result;
}

CooTensor CooTensor::clip_values(double limit, const RunOptions& options) const {
  check_clipping(*this, limit);
  return coalesce_and_apply(*this, Formula::clamp, limit, options);
}

bool CooTensor::equals(const CooTensor& other, const RunOptions& options) const {
  if (!have_same_shape(*this, other) || dtype() != other.dtype() || device() != other.device())
    return false;
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const CoalescedEntries a = coalesce_entries(context, *this);
  const CoalescedEntries b = coalesce_entries(context, other);
  const RowPlan plan = plan_rows(context, {.ids = concatenate_rows(context, a.keys, b.keys),
                                           .row_count = get_sparse_shape(*this).numel(),
                                           .needs_inverse_index = true});
  const IndexArray inverse_of_b{
      static_cast<const std::int32_t*>(plan.inverse.data) + a.keys.numel(), false};
  return have_equal_elements(context,
                             scatter_rows(context, a.values, plan.inverse, plan.rows.numel()),
                             scatter_rows(context, b.values, inverse_of_b, plan.rows.numel()));
}

}  // namespace gradshard
