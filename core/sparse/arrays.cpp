#include "core/sparse/arrays.h"

#include <cmath>

#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

Shape make_shape_with_rows(const Tensor& tensor, std::int64_t row_count) {
  return Shape{row_count}.joined(tensor.shape().from(1));
}

void copy_rows(Context& context, const Tensor& prototype, std::int64_t count, RowArray from,
               RowArray to) {
  context.get_backend(prototype.device())
      .for_each_element(ComputeElementwise{Formula::copy, prototype.dtype(), to, from, from, 0, 0},
                        count, get_row_size(prototype));
}

}  // namespace

void check_numeric_dtype(const char* operation, const Tensor& values) {
  if (values.dtype() == DType::byte)
    throw_error("{}: values must be numbers, not bytes", operation);
  if (is_half_type(values.dtype()))
    throw_error("{}: values cannot be {}: convert them to float32", operation,
                to_string(values.dtype()));
}

void check_float_dtype(const char* operation, const Tensor& values) {
  if (is_float_type(values.dtype())) return;
  throw_error("{}: values must be float32 or float64, not {}", operation,
              to_string(values.dtype()));
}

void check_dtype_and_device(const char* operation, const Tensor& first, const Tensor& second) {
  if (first.dtype() == second.dtype() && first.device() == second.device()) return;
  throw_error("{}: dtype or device mismatch: {} on {} and {} on {}", operation,
              to_string(first.dtype()), to_string(first.device()), to_string(second.dtype()),
              to_string(second.device()));
}

std::int64_t get_row_size(const Tensor& tensor) { return tensor.shape().from(1).numel(); }

RowArray make_row_array(const Tensor& tensor, IndexArray row_indices) {
  return {tensor.raw(), get_row_size(tensor), row_indices};
}

void check_scalar_factor(DType dtype, double factor) {
  constexpr double kMaxExactInteger = 0x1p53;
  if (is_float_type(dtype) ||
      (std::trunc(factor) == factor && std::abs(factor) <= kMaxExactInteger))
    return;
  throw_error("a scalar for {} values must be an integer of magnitude at most 2^53, not {}",
              to_string(dtype), factor);
}

void compute_elements(Context& context, Formula formula, const Tensor& out, const Tensor& x,
                      const Tensor& y, double a, double b) {
  check_scalar_factor(x.dtype(), a);
  check_scalar_factor(x.dtype(), b);
  // Split into long rows, which vectorise, and one row for the remainder.
  constexpr std::int64_t kColumnCount = 1024;
  const auto launch = [&](std::int64_t first, std::int64_t row_count, std::int64_t column_count) {
    const auto make_array = [&](const void* data) {
      return RowArray{static_cast<const std::byte*>(data) + first * size_of(x.dtype()),
                      kColumnCount};
    };
    context.get_backend(x.device())
        .for_each_element(ComputeElementwise{formula, x.dtype(), make_array(out.mutable_raw()),
                                             make_array(x.raw()), make_array(y.raw()), a, b},
                          row_count, column_count);
  };
  launch(0, x.numel() / kColumnCount, kColumnCount);
  launch(x.numel() / kColumnCount * kColumnCount, 1, x.numel() % kColumnCount);
}

Tensor map_elements(Context& context, Formula formula, const Tensor& x, double a) {
  const Tensor input = context.make_contiguous(x, x.device());
  Tensor out = context.allocate_tensor(x.shape(), x.dtype(), x.device());
  compute_elements(context, formula, out, input, input, a);
  return out;
}

Tensor gather_rows(Context& context, const Tensor& tensor, IndexArray row_indices,
                   std::int64_t count) {
  Tensor out =
      context.allocate_tensor(make_shape_with_rows(tensor, count), tensor.dtype(), tensor.device());
  copy_rows(context, tensor, count, make_row_array(tensor, row_indices), make_row_array(out));
  return out;
}

Tensor scatter_rows(Context& context, const Tensor& rows, IndexArray row_indices,
                    std::int64_t row_count) {
  Tensor out = context.allocate_zeroed_tensor(make_shape_with_rows(rows, row_count), rows.dtype(),
                                              rows.device());
  copy_rows(context, rows, rows.size(0), make_row_array(rows), make_row_array(out, row_indices));
  return out;
}

Tensor concatenate_rows(Context& context, const Tensor& first, const Tensor& second) {
  const std::int64_t row_count = first.size(0) + second.size(0);
  Tensor out = context.allocate_tensor(make_shape_with_rows(first, row_count), first.dtype(),
                                       first.device());
  context.copy_tensor(first, out.slice(0, first.size(0)));
  context.copy_tensor(second, out.slice(first.size(0), row_count));
  return out;
}

Tensor sum_row_ranges(Context& context, const Tensor& rows, const Tensor& splits) {
  const std::int64_t count = splits.numel() - 1;
  Tensor sums = context.allocate_zeroed_tensor(make_shape_with_rows(rows, count), rows.dtype(),
                                               rows.device());
  if (rows.numel() == 0) return sums;
  const Segments segments{.starts = static_cast<const std::uint32_t*>(splits.raw()),
                          .id_count = static_cast<std::uint32_t>(rows.size(0)),
                          .capacity = static_cast<std::uint32_t>(count)};
  MergeKernelArgs args{{.segments = segments,
                        .values = rows.raw(),
                        .stride = get_row_size(rows),
                        .dim = get_row_size(rows),
                        .dtype = rows.dtype()},
                       sums.mutable_raw()};
  context.get_backend(rows.device()).merge_rows({&args, 1}, rows.dtype());
  return sums;
}

bool have_equal_elements(Context& context, const Tensor& first, const Tensor& second) {
  const Device device = first.device();
  const Tensor x = context.make_contiguous(first, device);
  const Tensor y = context.make_contiguous(second, device);
  const Tensor flag = context.allocate_zeroed_tensor({1}, DType::int64, device);
  context.get_backend(device).for_each_element(
      FlagDifferences{x.dtype(), {x.raw(), 1}, {y.raw(), 1}, flag.mutable_data<std::int64_t>(), 0},
      x.numel(), 1);
  return read_index(context, flag, 0) == 0;
}

Tensor find_flagged(Context& context, const Tensor& flags) {
  Tensor positions = context.allocate_tensor(flags.shape(), DType::int64, flags.device());
  if (flags.numel() == 0) return positions;
  return positions.slice(0, context.get_backend(flags.device())
                                .select_flagged(flags.data<std::int64_t>(), flags.numel(),
                                                positions.mutable_data<std::int64_t>()));
}

std::int64_t find_max_index(Context& context, const Tensor& indices) {
  Backend& backend = context.get_backend(indices.device());
  const Tensor max_index = context.allocate_tensor({1}, DType::int64, indices.device());
  backend.for_each_element(FillSequence{-1, max_index.mutable_data<std::int64_t>()}, 1, 1);
  backend.for_each_element(
      FindMaxIndex{make_index_array(indices), max_index.mutable_data<std::int64_t>()},
      indices.numel(), 1);
  return read_index(context, max_index, 0);
}

std::int64_t read_index(Context& context, const Tensor& indices, std::int64_t position) {
  const Tensor element = context.make_contiguous(indices[position], Device::cpu());
  return make_index_array(element)[0];
}

Tensor copy_indices(Context& context, const Tensor& indices, DType dtype) {
  Tensor copy = context.allocate_tensor(indices.shape(), dtype, indices.device());
  if (dtype == indices.dtype()) {
    context.copy_tensor(indices, copy);
  } else {
    const Tensor source = context.make_contiguous(indices, indices.device());
    context.get_backend(copy.device())
        .for_each_element(CopyIndices{make_index_array(source), make_index_output(copy)},
                          copy.numel(), 1);
  }
  return copy;
}

}  // namespace gradshard::detail
