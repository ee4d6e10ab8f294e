#pragma once

#include <gradshard/shape.h>

#include <array>
#include <atomic>
#include <cstdint>

#include "core/base/host_device.h"

#ifdef __CUDACC__
#include <cuda/atomic>
#endif

namespace gradshard::detail {

/// The limit per call, so that positions fit 32 bits.
inline constexpr std::int64_t kMaxIdCount = INT32_MAX - 1;

/// Pads the end of a list of rows whose length only the GPU knows.
inline constexpr std::int64_t kNoRow = -1;

/// A table's optional padding id. In a hashed table it can be any value.
struct Padding {
  bool exists = false;
  std::int64_t id = 0;

  GRADSHARD_HOST_DEVICE bool matches_id(std::int64_t other) const {
    return (static_cast<int>(exists) & static_cast<int>(other == id)) != 0;
  }
};

/// Contiguous int32 or int64 indices.
struct IndexArray {
  const void* data = nullptr;
  bool is_64_bit = true;

  GRADSHARD_HOST_DEVICE std::int64_t operator[](std::int64_t position) const {
    return is_64_bit ? static_cast<const std::int64_t*>(data)[position]
                     : static_cast<const std::int32_t*>(data)[position];
  }
};

struct IndexOutput {
  void* data = nullptr;
  bool is_64_bit = true;

  GRADSHARD_HOST_DEVICE void set_index(std::int64_t position, std::int64_t index) const {
    if (is_64_bit) {
      static_cast<std::int64_t*>(data)[position] = index;
    } else {
      static_cast<std::int32_t*>(data)[position] = static_cast<std::int32_t>(index);
    }
  }
};

using Axes = std::array<std::int64_t, Shape::kMaxRank>;

/// For a value that all threads of a kernel share.
template <class T>
GRADSHARD_HOST_DEVICE auto make_atomic_ref(T& value) {
#ifdef __CUDACC__
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_device>(value);
#else
  return std::atomic_ref(value);
#endif
}

GRADSHARD_HOST_DEVICE inline bool is_index_in_range(std::int64_t index, std::int64_t limit) {
  return static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(limit);
}

/// The first out-of-range index that kernels found. Kernels report it here, as they cannot throw.
struct InvalidIndex {
  /// The label and position, inverted: the earliest is the largest, and zero means none.
  std::uint64_t priority = 0;
  std::int64_t value = 0;
  int lock = 0;

  GRADSHARD_HOST_DEVICE bool exists() const { return priority != 0; }
  /// The caller's label for the array: a table index, an axis or a SplitError.
  int get_label() const { return static_cast<int>(~priority >> 32); }
  std::int64_t get_position() const { return static_cast<std::uint32_t>(~priority); }

  /// Thread-safe.
  GRADSHARD_HOST_DEVICE void report_index(int label, std::int64_t position, std::int64_t index) {
    const auto current_priority = make_atomic_ref(priority);
    const auto is_locked = make_atomic_ref(lock);
    const std::uint64_t new_priority = ~(static_cast<std::uint64_t>(label) << 32 | position);
    while (new_priority > current_priority.load()) {
      if (is_locked.exchange(1) != 0) continue;
      if (new_priority > current_priority.load()) {
        current_priority.store(new_priority);
        value = index;
      }
      is_locked.store(0);
    }
  }
};

}  // namespace gradshard::detail
