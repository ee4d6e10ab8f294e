#pragma once

#include <cstdint>

#include "core/embedding/segments.h"
#include "core/kernels/indices.h"

namespace gradshard::detail {

/// Converts each entry's coordinates to its row-major offset, and reports those out of range.
struct FlattenIndices {
  IndexArray coordinates;  ///< `axis_count` x `entry_count`
  std::int64_t entry_count;
  int axis_count;
  Axes sizes;
  std::int64_t* offsets;
  InvalidIndex* invalid_index;
  int first_label = 0;  ///< The label of the first axis.

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    if (axis_count == 2) {
      return loop([op = *this](std::int64_t entry, auto) {
        op.store_offset(entry, op.append_axis(op.append_axis(0, 0, entry), 1, entry));
      });
    }
    loop([op = *this](std::int64_t entry, auto) {
      std::int64_t offset = 0;
      for (int axis = 0; axis < op.axis_count; ++axis) offset = op.append_axis(offset, axis, entry);
      op.store_offset(entry, offset);
    });
  }

  GRADSHARD_HOST_DEVICE std::int64_t append_axis(std::int64_t offset, int axis,
                                                 std::int64_t entry) const {
    const std::int64_t index = coordinates[axis * entry_count + entry];
    if (is_index_in_range(index, sizes[axis])) [[likely]] {
      return offset * sizes[axis] + index;
    }
    invalid_index->report_index(first_label + axis, entry, index);
    return offset;
  }

  GRADSHARD_HOST_DEVICE void store_offset(std::int64_t entry, std::int64_t offset) const {
    if (offsets != nullptr) offsets[entry] = offset;
  }
};

struct UnflattenIndices {
  const std::int64_t* offsets;
  std::int64_t entry_count;
  int axis_count;
  Axes sizes;
  IndexOutput coordinates;  ///< `axis_count` x `entry_count`

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t entry, std::int64_t /*column*/) const {
    std::int64_t offset = offsets[entry];
    for (int axis = axis_count - 1; axis > 0; --axis) {
      const std::int64_t quotient = offset / sizes[axis];
      coordinates.set_index(axis * entry_count + entry, offset - quotient * sizes[axis]);
      offset = quotient;
    }
    if (axis_count > 0) coordinates.set_index(entry, offset);
  }
};

/// Computes the memory offset of each element in the row-major `blocks` of a strided tensor.
struct LocateElements {
  const std::int64_t* blocks;
  std::int64_t block_size;
  int rank;
  Axes sizes;
  Axes strides;
  std::int64_t* offsets;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t entry, std::int64_t column) const {
    std::int64_t quotient = blocks[entry] * block_size + column;
    std::int64_t offset = 0;
    for (int axis = rank - 1; axis > 0; quotient /= sizes[axis], --axis) {
      offset += quotient % sizes[axis] * strides[axis];
    }
    offsets[entry * block_size + column] = offset + quotient * strides[0];
  }
};

/// Copies a matrix of indices to another type, optionally subtracting each row's first index.
struct CopyIndices {
  IndexArray source;
  IndexOutput target;
  std::int64_t source_stride = 1;
  std::int64_t column_count = 1;
  bool subtracts_first = false;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    const std::int64_t first = subtracts_first ? source[row * source_stride] : 0;
    target.set_index(row * column_count + column, source[row * source_stride + column] - first);
  }
};

struct FindMaxIndex {
  IndexArray indices;
  std::int64_t* max_index;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t position, std::int64_t /*column*/) const {
    const auto current_max = make_atomic_ref(*max_index);
    const std::int64_t index = indices[position];
    for (std::int64_t observed = current_max.load();
         index > observed && !current_max.compare_exchange_weak(observed, index);) {
    }
  }
};

struct FillSequence {
  std::int64_t first;
  std::int64_t* values;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t index, std::int64_t /*column*/) const {
    values[index] = first + index;
  }
};

struct FindLastOccurrences {
  Segments segments;
  std::int64_t* positions;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t /*column*/) const {
    positions[row] =
        segments.get_position(segments.get_start(static_cast<std::uint32_t>(row) + 1) - 1);
  }
};

/// Searches `other_keys` for the ascending `keys`, in runs of `run_length` (1 on a GPU). Writes
/// each key's lower bound to `offsets`, and whether it is present to `flags`.
struct FindKeys {
  const std::int64_t* keys;
  std::int64_t key_count;
  const std::int64_t* other_keys;
  std::int64_t other_key_count;  ///< At least 1.
  std::int64_t run_length;
  std::int64_t* offsets;
  std::int64_t* flags;

  // Two halves are interleaved, as each key's offset depends on that of the previous key.
  GRADSHARD_HOST_DEVICE void operator()(std::int64_t run_index, std::int64_t /*column*/) const {
    const std::int64_t first = run_index * run_length;
    const std::int64_t count = key_count - first < run_length ? key_count - first : run_length;
    const std::int64_t half = count / 2;
    std::int64_t first_half_offset = search_key(0, keys[first]);
    std::int64_t second_half_offset = search_key(first_half_offset, keys[first + half]);
    for (std::int64_t i = first; i < first + half; ++i) {
      first_half_offset = find_key(i, first_half_offset);
      second_half_offset = find_key(i + half, second_half_offset);
    }
    if (count % 2 == 1) find_key(first + count - 1, second_half_offset);
  }

 private:
  /// The result is usually close to `offset`, so a branch-free linear search comes first.
  GRADSHARD_HOST_DEVICE std::int64_t find_key(std::int64_t i, std::int64_t offset) const {
    constexpr int kLinearSearchLength = 5;
    const std::int64_t key = keys[i];
    const std::int64_t* candidates = other_keys + offset;
    if (offset + kLinearSearchLength < other_key_count && candidates[kLinearSearchLength] >= key)
        [[likely]] {
      // Keys are not negative, so the sign of their difference orders them.
      for (int k = 0; k < kLinearSearchLength; ++k) offset -= (candidates[k] - key) >> 63;
    } else {
      offset = search_key(offset, key);
    }
    offsets[i] = offset;
    flags[i] = other_keys[offset] == key ? 1 : 0;
    return offset;
  }

  /// An exponential and then binary search from `low`. The result is at most the last index.
  GRADSHARD_HOST_DEVICE std::int64_t search_key(std::int64_t low, std::int64_t key) const {
    std::int64_t high = other_key_count - 1;
    for (std::int64_t stride = 16; low + stride < high; low += stride, stride *= 4) {
      if (other_keys[low + stride] < key) continue;
      high = low + stride;
      break;
    }
    while (low < high) {
      const std::int64_t middle = low + (high - low) / 2;
      const bool is_after = other_keys[middle] < key;
      low = is_after ? middle + 1 : low;
      high = is_after ? high : middle;
    }
    return low;
  }
};

}  // namespace gradshard::detail
