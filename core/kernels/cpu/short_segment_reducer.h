#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace gradshard::detail::cpu {

/// Sums consecutive segments of scalars, each from left to right.
///
/// One segment at a time would stall on each addition and mispredict each segment's end. So four
/// segments are summed in parallel, four values at a time, padded with -0.0, the additive identity.
template <class T, class Index>
struct ShortSegmentReducer {
  static constexpr int kMaxShortLength = 64;

  const T* values;
  std::int64_t value_count;  ///< The readable length of `values`.
  const Index* starts;       ///< Segment `i` begins at `values[starts[i] - origin]`.
  std::int64_t origin;
  T initial;  ///< The initial value of each sum. An empty segment gives 0.

  /// Delegates a segment longer than kMaxShortLength to `sum_long_segment(segment)`.
  template <class SumLongSegment>
  void sum_segments(std::int64_t segment, std::int64_t end, T* out,
                    const SumLongSegment& sum_long_segment) const {
    for (; segment + 4 <= end && starts[segment + 4] - origin + kMaxShortLength <= value_count;
         segment += 4) {
      if (!sum_four_segments(segment, out + segment)) continue;
      for (std::int64_t index = segment; index < segment + 4; ++index) {
        if (get_length(index) > kMaxShortLength) out[index] = sum_long_segment(index);
      }
    }
    for (; segment < end; ++segment)
      out[segment] =
          get_length(segment) > kMaxShortLength ? sum_long_segment(segment) : sum_segment(segment);
  }

  T sum_segment(std::int64_t segment) const {
    T sum = get_length(segment) > 0 ? initial : 0;
    for (std::int64_t i = starts[segment]; i < starts[segment + 1]; ++i) sum += values[i - origin];
    return sum;
  }

 private:
  using Count = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
  using Vector4 [[gnu::vector_size(4 * sizeof(T))]] = T;
  using Count4 [[gnu::vector_size(4 * sizeof(T))]] = Count;

  Count get_length(std::int64_t segment) const {
    return static_cast<Count>(starts[segment + 1] - starts[segment]);
  }

  /// Returns whether it skipped a long segment.
  bool sum_four_segments(std::int64_t segment, T* out) const {
    const Count4 full_lengths{get_length(segment), get_length(segment + 1), get_length(segment + 2),
                              get_length(segment + 3)};
    const Count4 lengths = full_lengths > kMaxShortLength ? 0 : full_lengths;
    const Count max_length = std::max({lengths[0], lengths[1], lengths[2], lengths[3]});
    Vector4 negative_zeros = -Vector4{};
    Vector4 sums = lengths > 0 ? Vector4{initial, initial, initial, initial} : Vector4{};
    for (Count offset = 0; offset < max_length; offset += 4) {
      Vector4 a, b, c, d;  // NOLINT(readability-isolate-declaration)
      const T* next = values + offset;
      std::memcpy(&a, next + (starts[segment] - origin), sizeof a);
      std::memcpy(&b, next + (starts[segment + 1] - origin), sizeof b);
      std::memcpy(&c, next + (starts[segment + 2] - origin), sizeof c);
      std::memcpy(&d, next + (starts[segment + 3] - origin), sizeof d);
      Vector4 ab_low = __builtin_shufflevector(a, b, 0, 4, 1, 5);
      Vector4 cd_low = __builtin_shufflevector(c, d, 0, 4, 1, 5);
      Vector4 ab_high = __builtin_shufflevector(a, b, 2, 6, 3, 7);
      Vector4 cd_high = __builtin_shufflevector(c, d, 2, 6, 3, 7);
      const Count4 remaining = lengths - offset;
      sums += remaining > 0 ? __builtin_shufflevector(ab_low, cd_low, 0, 1, 4, 5) : negative_zeros;
      sums += remaining > 1 ? __builtin_shufflevector(ab_low, cd_low, 2, 3, 6, 7) : negative_zeros;
      sums +=
          remaining > 2 ? __builtin_shufflevector(ab_high, cd_high, 0, 1, 4, 5) : negative_zeros;
      sums +=
          remaining > 3 ? __builtin_shufflevector(ab_high, cd_high, 2, 3, 6, 7) : negative_zeros;
    }
    std::memcpy(out, &sums, sizeof sums);
    return std::max({full_lengths[0], full_lengths[1], full_lengths[2], full_lengths[3]}) >
           kMaxShortLength;
  }
};

}  // namespace gradshard::detail::cpu
