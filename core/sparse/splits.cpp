#include "core/sparse/splits.h"

#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

/// A GPU assigns a warp to each row, because a row may be long.
int get_lane_count(Device device) { return device.is_cuda() ? 32 : 1; }

std::int64_t get_rows_per_batch(const Tensor& splits) { return splits.size(splits.rank() - 1) - 1; }
std::int64_t get_batch_count(const Tensor& splits) {
  return splits.shape().first(splits.rank() - 1).numel();
}

void check_split_error(Context& context, std::string_view name, Device device, std::int64_t limit) {
  const auto invalid = context.consume_invalid_index(device);
  if (!invalid) return;
  const std::string location =
      fmt::format("{}: {} at position {}", name, invalid->value, invalid->get_position());
  switch (static_cast<SplitError>(invalid->get_label())) {
    case SplitError::nonzero_first:
      throw_error("{} must be 0", location);
    case SplitError::descending:
      throw_error("{} is less than the previous split", location);
    case SplitError::mismatched_last:
      throw_error("{} must equal the element count {}", location, limit);
    case SplitError::out_of_range:
      throw_error("{} is out of range for size {}", location, limit);
    case SplitError::unsorted:
      throw_error("{} is out of order or repeated", location);
  }
}

}  // namespace

void check_splits(Context& context, std::string_view name, const Tensor& splits,
                  std::int64_t size) {
  Backend& backend = context.get_backend(splits.device());
  const std::int64_t row_count = get_rows_per_batch(splits);
  backend.for_each_element(
      CheckSplits{make_index_array(splits), row_count, size, backend.get_invalid_index()},
      get_batch_count(splits), row_count + 1);
  check_split_error(context, name, splits.device(), size);
}

void check_ascending(Context& context, std::string_view name, const Tensor& indices,
                     std::int64_t limit, const std::int64_t* rows) {
  Backend& backend = context.get_backend(indices.device());
  backend.for_each_element(
      CheckAscending{make_index_array(indices), limit, rows, backend.get_invalid_index()},
      indices.numel(), 1);
  check_split_error(context, name, indices.device(), limit);
}

Tensor compute_row_splits(Context& context, const Tensor& row_ids, std::int64_t row_count,
                          DType dtype) {
  if (row_count == INT64_MAX)
    throw_error<OutOfMemory>("cannot allocate the splits of {} rows", row_count);
  Tensor splits = context.allocate_tensor({row_count + 1}, dtype, row_ids.device());
  const int lane_count = row_count > row_ids.numel() ? get_lane_count(row_ids.device()) : 1;
  context.get_backend(row_ids.device())
      .for_each_element(SplitSortedRows{make_index_array(row_ids), row_ids.numel(), row_count,
                                        make_index_output(splits), lane_count},
                        row_ids.numel() + 1, lane_count);
  return splits;
}

Tensor expand_splits(Context& context, const Tensor& splits, std::int64_t size,
                     IndexArray origins) {
  Tensor out =
      context.allocate_tensor({get_batch_count(splits) * size}, DType::int64, splits.device());
  const std::int64_t row_count = get_rows_per_batch(splits);
  const int lane_count = get_lane_count(splits.device());
  context.get_backend(splits.device())
      .for_each_element(ExpandSplits{make_index_array(splits), row_count, size, origins,
                                     out.mutable_data<std::int64_t>(), lane_count},
                        get_batch_count(splits) * row_count, lane_count);
  return out;
}

}  // namespace gradshard::detail
