#pragma once

#include <array>
#include <cstdint>

#include "core/base/half.h"
#include "core/kernels/indices.h"

namespace gradshard::detail {

/// Converts rows to float32. `divisors` converts the gradient of a bag's mean to that of its sum.
struct WidenRows {
  const void* rows;
  DType dtype;
  std::int64_t stride;
  std::int64_t dim;
  const float* divisors;
  float* out;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    dispatch_weight_type(dtype, [&](auto zero) { widen_rows<decltype(zero)>(loop); });
  }

  template <class T, class Loop>
  GRADSHARD_HOST_DEVICE void widen_rows(const Loop& loop) const {
    loop([op = *this](std::int64_t row) {
      const T* source = static_cast<const T*>(op.rows) + row * op.stride;
      const float divisor = op.divisors != nullptr ? op.divisors[row] : 1;
      return [source, divisor, target = op.out + row * op.dim](std::int64_t column) {
        target[column] = convert_to_float32(source[column]) / divisor;
      };
    });
  }
};

/// For each occurrence of an id, adds the dot product of its row and its bag's gradient to `out`.
struct ComputeWeightGradients {
  const std::uint32_t* order;
  const std::uint32_t* bags;
  IndexArray inverse;
  const std::int64_t* ids;  ///< One for each of `rows`.
  Padding padding;
  const float* rows;
  DType dtype;
  std::int64_t dim;
  const float* gradients;
  std::int64_t gradients_stride;
  float* out;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t occurrence, std::int64_t /*column*/) const {
    const std::int64_t position = order[occurrence];
    const std::int64_t row = inverse[position];
    const float* weights = rows + row * get_weight_word_count(dtype, dim);
    const float* gradient = gradients + bags[occurrence] * gradients_stride;
    float sum = 0;
    for (std::int64_t i = 0; i < dim; ++i) sum += read_weight(weights, dtype, i) * gradient[i];
    out[position] += padding.matches_id(ids[row]) ? 0 : sum;
  }
};

/// The labels of InvalidIndex for invalid bags. They are greater than any table index.
enum class BagError : int {  // NOLINT(performance-enum-size)
  nonzero_first_offset = INT32_MAX - 2,
  invalid_length,
  mismatched_id_count
};

/// Writes a 0 and then each bag's length. An invalid length is reported, and written as 0.
struct ComputeBagLengths {
  IndexArray boundaries;
  std::int64_t boundary_count;
  bool has_offsets;           ///< Otherwise `boundaries` are lengths.
  std::int64_t fixed_length;  ///< Of every bag, if there are no `boundaries`.
  std::int64_t id_count;
  std::int64_t* lengths;
  InvalidIndex* invalid_index;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t i, std::int64_t /*column*/) const {
    if (i == 0 && has_offsets && boundary_count > 0 && boundaries[0] != 0)
      invalid_index->report_index(static_cast<int>(BagError::nonzero_first_offset), 0,
                                  boundaries[0]);
    const std::int64_t length = i == 0 ? 0 : get_length(i - 1);
    const bool is_valid = is_index_in_range(length, id_count + 1);
    if (!is_valid) [[unlikely]]
      invalid_index->report_index(static_cast<int>(BagError::invalid_length), i - 1, length);
    lengths[i] = is_valid ? length : 0;
  }

  GRADSHARD_HOST_DEVICE std::int64_t get_length(std::int64_t bag) const {
    if (boundary_count == 0) return fixed_length;
    if (!has_offsets) return boundaries[bag];
    // Unsigned, as the difference of invalid offsets may overflow.
    const std::uint64_t end = bag + 1 < boundary_count ? boundaries[bag + 1] : id_count;
    return static_cast<std::int64_t>(end - static_cast<std::uint64_t>(boundaries[bag]));
  }
};

/// Writes each input's splits, on a grid of inputs x (`bag_count` + 1). They ascend from 0 to the
/// input's id count even if that count is reported as wrong, so later kernels stay within bounds.
struct ComputeInputSplits {
  static constexpr int kMaxInputCount = 64;

  const std::int64_t* bag_starts;  ///< Of the bags of all inputs, followed by their end.
  std::int64_t bag_count;
  std::int32_t* splits;
  InvalidIndex* invalid_index;
  int first_input = 0;
  /// By value, because a copy to a GPU would make the host wait.
  std::array<std::int32_t, kMaxInputCount> id_counts = {};

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t bag) const {
    const std::int64_t input = first_input + row;
    const std::int64_t split = bag_starts[input * bag_count + bag] - bag_starts[input * bag_count];
    const std::int32_t id_count = id_counts[row];
    if (bag == bag_count && split != id_count) [[unlikely]]
      invalid_index->report_index(static_cast<int>(BagError::mismatched_id_count), input, split);
    splits[input * (bag_count + 1) + bag] =
        bag == bag_count || split > id_count ? id_count : static_cast<std::int32_t>(split);
  }
};

}  // namespace gradshard::detail
