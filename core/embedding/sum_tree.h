#pragma once

#include <gradshard/dtype.h>

#include <cstdint>

#include "core/base/host_device.h"
#include "core/embedding/segments.h"

// The order in which a row's duplicates are added, which makes every merge deterministic.
//
// A row's occurrences are level 0. While a level has more than kFanIn terms, they are added from
// left to right in chunks of kFanIn, and the chunks' sums are the next level. The last level is
// added from left to right. So a hot row is summed in parallel, by a tree that depends only on its
// own occurrences.

namespace gradshard::detail {

inline constexpr int kFanInBits = 7;
inline constexpr std::uint32_t kFanIn = 1U << kFanInBits;

/// Terms `first` up to `first + count` of one row at one level.
struct SegmentRange {
  std::uint32_t start = 0;  ///< The row's start in `Segments::order`.
  int level = 0;
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

/// A row's term count at `level`, which must be at most its top level.
GRADSHARD_HOST_DEVICE inline std::uint32_t get_term_count(int level,
                                                          std::uint32_t occurrence_count) {
  return ((occurrence_count - 1) >> (kFanInBits * level)) + 1;
}

GRADSHARD_HOST_DEVICE inline int get_top_level(std::uint32_t occurrence_count) {
  int level = 0;
  while (occurrence_count > kFanIn && get_term_count(level, occurrence_count) > kFanIn) ++level;
  return level;
}

/// The terms of the top level of `row`.
GRADSHARD_HOST_DEVICE inline SegmentRange get_final_terms(const Segments& segments,
                                                          std::uint32_t row) {
  const std::uint32_t start = segments.get_start(row);
  const std::uint32_t occurrence_count = segments.get_start(row + 1) - start;
  const int level = get_top_level(occurrence_count);
  return {start, level, 0, get_term_count(level, occurrence_count)};
}

// Terms above level 0 are stored in slots that need no list of the hot rows. Divide `order` into
// windows as wide as one term of the level. Only a row wider than that has such terms, so at most
// two begin in a window: a row's first, in the odd slot, and a later one, in the even slot.

GRADSHARD_HOST_DEVICE inline std::uint32_t get_slot_count(int level, std::uint32_t id_count) {
  return 2 * get_term_count(level, id_count);
}

/// The total slot count of the levels below `level`.
GRADSHARD_HOST_DEVICE inline std::uint32_t get_first_slot(int level, std::uint32_t id_count) {
  std::uint32_t slot_count = 0;
  for (int lower_level = 1; lower_level < level; ++lower_level)
    slot_count += get_slot_count(lower_level, id_count);
  return slot_count;
}

GRADSHARD_HOST_DEVICE inline std::uint32_t get_term_slot(int level, std::uint32_t start,
                                                         std::uint32_t term) {
  return 2 * ((start >> (kFanInBits * level)) + term) + (term == 0 ? 1 : 0);
}

/// A position in the row that owns `slot`: its window's first if `slot` is even, else its last.
GRADSHARD_HOST_DEVICE inline std::int64_t get_slot_position(int level, std::uint32_t slot) {
  return (std::int64_t{(slot + 1) / 2} << (kFanInBits * level)) - slot % 2;
}

/// The terms of `level - 1` whose sum is stored in `slot`, or none if the slot is unused. `row` is
/// the row at `get_slot_position(level, slot)`.
GRADSHARD_HOST_DEVICE inline SegmentRange get_slot_chunk(const Segments& segments, int level,
                                                         std::uint32_t slot, std::uint32_t row) {
  if (row == segments.get_row_count()) return {};
  const std::uint32_t start = segments.get_start(row);
  const std::uint32_t lower_term_count =
      get_term_count(level - 1, segments.get_start(row + 1) - start);
  const std::uint32_t term = slot / 2 - (start >> (kFanInBits * level));
  const std::uint32_t first = term * kFanIn;
  if (lower_term_count <= kFanIn || first >= lower_term_count ||
      get_term_slot(level, start, term) != slot)
    return {};
  return {start, level - 1, first,
          lower_term_count - first < kFanIn ? lower_term_count - first : kFanIn};
}

/// A matrix whose rows are summed by `segments`.
struct SegmentSumInput {
  Segments segments;
  const void* values = nullptr;
  std::int64_t stride = 0;  ///< Elements from one input row to the next.
  std::int64_t dim = 0;
  /// The back end's scratch for the terms above level 0.
  void* partials = nullptr;
  /// For bag gradients: the plan's `order`. `segments.order` then holds bag indices.
  const std::uint32_t* positions = nullptr;
  /// If not null, a factor for each position. Only for float32 sums.
  const float* weights = nullptr;
  /// If not null, a divisor for each input row, applied before `weights`. Only for float32 sums.
  const float* divisors = nullptr;
  DType dtype = DType::float32;  ///< Of `values`. Half-precision rows are summed in float32.
  std::int64_t row_count = 0;    ///< Of `values`.

  GRADSHARD_HOST_DEVICE float get_weight(const SegmentRange& terms, std::uint32_t index) const {
    return weights[positions[terms.start + terms.first + index]];
  }
  GRADSHARD_HOST_DEVICE bool has_weights(const SegmentRange& terms) const {
    return weights != nullptr && terms.level == 0;
  }

  GRADSHARD_HOST_DEVICE int get_level_count() const {
    return segments.starts != nullptr ? get_top_level(segments.id_count) : 0;
  }
  std::int64_t get_partial_row_count() const {
    return get_first_slot(get_level_count() + 1, segments.id_count);
  }

  template <class T>
  GRADSHARD_HOST_DEVICE T* get_partial(int level, std::uint32_t slot) const {
    return static_cast<T*>(partials) + (get_first_slot(level, segments.id_count) + slot) * dim;
  }

  template <class T>
  GRADSHARD_HOST_DEVICE const T* get_input(std::uint32_t occurrence) const {
    return static_cast<const T*>(values) + segments.get_position(occurrence) * stride;
  }

  template <class T>
  GRADSHARD_HOST_DEVICE const T* get_term(const SegmentRange& terms, std::uint32_t index) const {
    if (terms.level == 0) return get_input<T>(terms.start + terms.first + index);
    return get_partial<T>(terms.level,
                          get_term_slot(terms.level, terms.start, terms.first + index));
  }
};

}  // namespace gradshard::detail
