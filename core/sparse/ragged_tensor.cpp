#include <gradshard/ragged_tensor.h>

#include <algorithm>
#include <ranges>

#include "core/base/throw_error.h"
#include "core/embedding/row_plan.h"
#include "core/sparse/arrays.h"
#include "core/sparse/splits.h"

namespace gradshard {

using namespace detail;

namespace {

void check_index_vector(std::string_view name, const Tensor& indices, Device device) {
  if (indices.rank() != 1 || !is_index_type(indices.dtype()) || indices.device() != device) {
    throw_error("{} must be an int32 or int64 vector on {}, not {} {} on {}", name,
                to_string(device), to_string(indices.dtype()), to_string(indices.shape()),
                to_string(indices.device()));
  }
  check_id_list(indices);
}

void check_ragged_components(const std::vector<Tensor>& axes, const char* kind,
                             const Tensor& values) {
  if (axes.empty() || axes.size() >= RaggedTensor::kMaxAxes) {
    throw_error("a ragged tensor has 2 to {} axes, not {}", RaggedTensor::kMaxAxes,
                axes.size() + 1);
  }
  check_numeric_dtype("RaggedTensor", values);
  if (values.rank() != 1 || values.numel() > kMaxIdCount) {
    throw_error("a ragged tensor's values must be a vector of at most {} elements, not shape {}",
                kMaxIdCount, to_string(values.shape()));
  }
  for (const auto [i, indices] : std::views::enumerate(axes))
    check_index_vector(fmt::format("{}({})", kind, i + 1), indices, values.device());
}

void check_item_index(const RaggedTensor& tensor, std::int64_t index) {
  if (!is_index_in_range(index, tensor.dim0()))
    throw_error("index {} is out of range for dim0={}", index, tensor.dim0());
}

}  // namespace

RaggedTensor::RaggedTensor(const std::vector<Tensor>& row_splits, Tensor values,
                           const RunOptions& options)
    : row_splits_(row_splits), values_(std::move(values)) {
  check_ragged_components(row_splits, "row_splits", values_);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  for (int axis = num_axes() - 1; axis > 0; --axis) {
    const std::string name = fmt::format("row_splits({})", axis);
    const Tensor splits = context.make_contiguous(row_splits[axis - 1], device());
    if (splits.numel() == 0) throw_error("{} must not be empty: it starts with 0", name);
    check_splits(context, name, splits, tot_size(axis));
    row_splits_[axis - 1] = copy_indices(context, splits, DType::int32).read_only();
  }
}

RaggedTensor RaggedTensor::from_row_ids(const std::vector<Tensor>& row_ids, Tensor values,
                                        std::optional<std::int64_t> dim0,
                                        const RunOptions& options) {
  check_ragged_components(row_ids, "row_ids", values);
  if (dim0 && !is_index_in_range(*dim0, kMaxIdCount))
    throw_error("dim0 must be from 0 to {}, not {}", kMaxIdCount - 1, *dim0);
  if (row_ids.back().numel() != values.numel()) {
    throw_error("from_row_ids: {} row ids do not match {} values", row_ids.back().numel(),
                values.numel());
  }
  const StreamScope scope(options);
  Context& context = scope.get_context();
  RaggedTensor result;
  std::optional<std::int64_t> row_count = dim0;
  for (const Tensor& axis_ids : row_ids) {
    const Tensor ids = context.make_contiguous(axis_ids, values.device());
    if (!row_count) row_count = std::min(find_max_index(context, ids), kMaxIdCount - 2) + 1;
    check_ascending(context, fmt::format("row_ids({})", result.num_axes()), ids, *row_count);
    result.row_splits_.push_back(
        compute_row_splits(context, ids, *row_count, DType::int32).read_only());
    row_count = ids.numel();
  }
  result.values_ = std::move(values);
  return result;
}

const Tensor& RaggedTensor::row_splits(int axis) const {
  if (axis < 1 || axis >= num_axes())
    throw_error("row_splits: axis must be from 1 to {}, not {}", num_axes() - 1, axis);
  return row_splits_[axis - 1];
}

Tensor RaggedTensor::row_ids(int axis, const RunOptions& options) const {
  const StreamScope scope(options);
  const Tensor& splits = row_splits(axis);
  return copy_indices(scope.get_context(),
                      expand_splits(scope.get_context(), splits, tot_size(axis)), DType::int32);
}

std::int64_t RaggedTensor::tot_size(int axis) const {
  if (!is_index_in_range(axis, num_axes()))
    throw_error("a ragged tensor of {} axes has no axis {}", num_axes(), axis);
  return axis == num_axes() - 1 ? values_.numel() : row_splits_[axis].numel() - 1;
}

Tensor RaggedTensor::row(std::int64_t index, const RunOptions& options) const {
  if (num_axes() != 2)
    throw_error("an item of a tensor with {} axes is ragged itself: use at()", num_axes());
  check_item_index(*this, index);
  const StreamScope scope(options);
  return values_.slice(read_index(scope.get_context(), row_splits_[0], index),
                       read_index(scope.get_context(), row_splits_[0], index + 1));
}

RaggedTensor RaggedTensor::at(std::int64_t index, const RunOptions& options) const {
  if (num_axes() == 2) throw_error("an item of a ragged tensor with 2 axes is a vector: use row()");
  check_item_index(*this, index);
  const StreamScope scope(options);
  Context& context = scope.get_context();
  RaggedTensor result;
  std::int64_t first = index;
  std::int64_t end = index + 1;
  for (int axis = 1; axis < num_axes(); ++axis) {
    const Tensor splits = row_splits(axis).slice(first, end + 1);
    if (axis > 1) {
      const Tensor rebased_splits = context.allocate_tensor(splits.shape(), DType::int32, device());
      context.get_backend(device()).for_each_element(
          CopyIndices{make_index_array(splits), make_index_output(rebased_splits), 0, 0, true}, 1,
          rebased_splits.numel());
      result.row_splits_.push_back(rebased_splits.read_only());
    }
    first = read_index(context, splits, 0);
    end = read_index(context, splits, splits.numel() - 1);
  }
  result.values_ = values_.slice(first, end);
  return result;
}

RaggedTensor RaggedTensor::select(const Tensor& indices, const RunOptions& options) const {
  check_index_vector("the indices", indices, device());
  const StreamScope scope(options);
  Context& context = scope.get_context();
  Backend& backend = context.get_backend(device());
  Tensor selected = context.make_contiguous(indices, device());
  backend.for_each_element(FlattenIndices{make_index_array(selected),
                                          selected.numel(),
                                          1,
                                          {dim0()},
                                          nullptr,
                                          backend.get_invalid_index()},
                           selected.numel(), 1);
  if (const auto invalid = context.consume_invalid_index(device())) {
    throw_error("index {} at position {} is out of range for dim0={}", invalid->value,
                invalid->get_position(), dim0());
  }

  RaggedTensor result;
  for (const Tensor& splits : row_splits_) {
    const std::int64_t count = selected.numel();
    const Tensor origins = context.allocate_tensor({count}, DType::int64, device());
    const Tensor ends = context.allocate_zeroed_tensor({count + 1}, DType::int64, device());
    std::int64_t* lengths = ends.mutable_data<std::int64_t>() + 1;
    backend.for_each_element(ComputeRowExtents{make_index_array(splits), make_index_array(selected),
                                               origins.mutable_data<std::int64_t>(), lengths},
                             count, 1);
    backend.compute_prefix_sums(lengths, count);
    const std::int64_t size = read_index(context, ends, count);
    if (size >= kMaxIdCount)
      throw_error("select: the result has {} items, more than the maximum of {}", size,
                  kMaxIdCount - 1);
    result.row_splits_.push_back(copy_indices(context, ends, DType::int32).read_only());
    selected = expand_splits(context, ends, size, make_index_array(origins));
  }
  result.values_ = gather_rows(context, context.make_contiguous(values_, device()),
                               make_index_array(selected), selected.numel());
  return result;
}

Tensor RaggedTensor::sum(const RunOptions& options) const {
  const StreamScope scope(options);
  return sum_row_ranges(scope.get_context(), scope.get_context().make_contiguous(values_, device()),
                        row_splits_.back());
}

Tensor RaggedTensor::sum_gradient(const Tensor& gradient, const RunOptions& options) const {
  check_dtype_and_device("sum_gradient", values_, gradient);
  const std::int64_t list_count = tot_size(num_axes() - 2);
  if (gradient.shape() != Shape{list_count}) {
    throw_error("sum_gradient: gradient must have shape ({}), not {}", list_count,
                to_string(gradient.shape()));
  }
  const StreamScope scope(options);
  Context& context = scope.get_context();
  const Tensor list_indices = expand_splits(context, row_splits_.back(), values_.numel());
  return gather_rows(context, context.make_contiguous(gradient, device()),
                     make_index_array(list_indices), values_.numel());
}

bool RaggedTensor::equals(const RaggedTensor& other, const RunOptions& options) const {
  if (dtype() != other.dtype() || device() != other.device()) return false;
  const StreamScope scope(options);
  const auto are_equal = [&](const Tensor& left, const Tensor& right) {
    return left.shape() == right.shape() && have_equal_elements(scope.get_context(), left, right);
  };
  return std::ranges::equal(row_splits_, other.row_splits_, are_equal) &&
         are_equal(values_, other.values_);
}

RaggedTensor RaggedTensor::with_values(Tensor values) const {
  check_ragged_components(row_splits_, "row_splits", values);
  if (values.numel() != values_.numel())
    throw_error("with_values: expected {} values, got {}", values_.numel(), values.numel());
  RaggedTensor result = *this;
  result.values_ = std::move(values);
  return result;
}

RaggedTensor RaggedTensor::to(Device device, Stream stream) const {
  RaggedTensor result = *this;
  for (Tensor& splits : result.row_splits_) splits = splits.to(device, stream).read_only();
  result.values_ = values_.to(device, stream);
  return result;
}

}  // namespace gradshard
