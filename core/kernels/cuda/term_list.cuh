// The innermost loop of merge and update: a sum of up to kFanIn rows, from left to right.
#pragma once

#include "core/embedding/sum_tree.h"
#include "core/kernels/cuda/quad.cuh"
#include "core/kernels/indices.h"

namespace gradshard::detail::gpu {

/// What a kernel may assume of its input. Narrower kinds use fewer registers and instructions.
enum class InputKind : std::uint8_t {
  plain,    ///< Aligned quads of the sums' type, without weights or divisors.
  aligned,  ///< Aligned quads, and a stride of less than 4 GiB.
  general
};

inline InputKind get_input_kind(const SegmentSumInput& input) {
  if (!has_aligned_quads(input.values, input.dtype, input.stride, input.dim) ||
      !is_index_in_range(input.stride, UINT32_MAX / sizeof(float)))
    return InputKind::general;
  const bool has_factors = input.weights != nullptr || input.divisors != nullptr;
  return has_factors || is_half_type(input.dtype) ? InputKind::aligned : InputKind::plain;
}

/// Rows of the input, or of the partial sums, that are added from left to right.
struct TermList {
  std::uint32_t first = 0;  ///< An index in `order`, or for partial sums an even slot.
  std::uint32_t count = 0;
  /// Most lists have one or two terms. Loading their rows' indices an iteration early leaves a
  /// single memory latency for each list.
  std::array<std::uint32_t, 2> first_rows{};
  bool is_partial = false;
};

__device__ inline TermList load_input_terms(const SegmentSumInput& input, std::uint32_t first,
                                            std::uint32_t count) {
  TermList list{first, count, {first, first + 1}};
  if (const std::uint32_t* order = input.segments.order; order != nullptr) {
    order += first;
    if (count > 0) list.first_rows[0] = __ldg(order);
    if (count > 1) list.first_rows[1] = __ldg(order + 1);
  }
  return list;
}

/// Reads four columns of a list's terms as `T`, in three dependent steps. It copies the fields that
/// it needs, as the compiler would otherwise recompute them for each term.
template <class T, InputKind kInput>
class TermReader {
  static constexpr bool kIsAligned = kInput != InputKind::general;
  static constexpr bool kConverts = kInput != InputKind::plain && std::is_same_v<T, float>;

 public:
  struct Index {
    std::uint32_t row = 0;
    std::uint32_t position = 0;  ///< The index in `weights`.
  };
  struct Term {
    std::conditional_t<kConverts, RawQuad<kIsAligned>, Quad<T>> quad;
    float weight = 1;
    float divisor = 1;
  };

  __device__ TermReader(const SegmentSumInput& input, const TermList& list, int column)
      : input_(input),
        list_(list),
        dtype_(is_converted() ? input.dtype : DType::float32),
        remaining_column_count_(kIsAligned ? 4 : static_cast<int>(input.dim) - column) {
    const int element_bytes = is_half_type(dtype_) ? 2 : sizeof(T);
    const void* matrix = input.values;
    std::int64_t stride = input.stride;
    if (list.is_partial) {
      matrix = input.partials;
      stride = input.dim;
    }
    first_row_ = static_cast<const std::byte*>(matrix) + std::int64_t{column} * element_bytes;
    stride_bytes_ = stride * element_bytes;
    asm("" : "+l"(first_row_));
  }

  __device__ Index load_first_index(int term) const {
    return {list_.first_rows[term], has_weights() ? __ldg(get_positions() + term) : 0};
  }

  /// Loads the indices of the terms from `first_term` on. Those past the last term are unchanged.
  template <std::size_t kCount>
  __device__ void load_indices(std::uint32_t first_term, std::array<Index, kCount>& indices) const {
    const int remaining_count = static_cast<int>(list_.count - first_term);
    const auto for_each_term = [&](const auto& body) {
#pragma unroll
      for (int k = 0; k < static_cast<int>(kCount); ++k) {
        if (k < remaining_count) body(k);
      }
    };
    if (list_.is_partial || input_.segments.order == nullptr) {
      const int step = list_.is_partial ? 2 : 1;
      for_each_term([&](int k) { indices[k].row = list_.first + step * (first_term + k); });
    } else {
      const std::uint32_t* order = input_.segments.order + (list_.first + first_term);
      asm("" : "+l"(order));
      for_each_term([&](int k) { indices[k].row = __ldg(order + k); });
    }
    if (has_weights()) {
      const std::uint32_t* positions = get_positions() + first_term;
      for_each_term([&](int k) { indices[k].position = __ldg(positions + k); });
    }
  }

  __device__ Term load_term(const Index& index) const {
    const std::byte* row = first_row_ + std::uint64_t{index.row} * stride_bytes_;
    if constexpr (kConverts) {
      return {{row, dtype_, 0, remaining_column_count_},
              has_weights() ? __ldg(input_.weights + index.position) : 1,
              has_divisors() ? __ldg(input_.divisors + index.row) : 1};
    } else {
      return {load_quad<kIsAligned>(reinterpret_cast<const T*>(row), 0, remaining_column_count_)};
    }
  }

  __device__ Quad<T> get_value(const Term& term) const {
    if constexpr (kConverts) {
      Quad<float> quad = term.quad.widen_to_float32(dtype_);
      if (has_divisors()) quad = divide_quad(quad, term.divisor);
      return multiply_quad(quad, term.weight);
    } else {
      return term.quad;
    }
  }

 private:
  __device__ bool is_converted() const { return kConverts && !list_.is_partial; }
  __device__ bool has_weights() const { return is_converted() && input_.weights != nullptr; }
  __device__ bool has_divisors() const { return is_converted() && input_.divisors != nullptr; }
  __device__ const std::uint32_t* get_positions() const { return input_.positions + list_.first; }

  const SegmentSumInput& input_;
  const TermList& list_;
  DType dtype_;
  int remaining_column_count_;
  const std::byte* first_row_;  // At the thread's first column.
  std::conditional_t<kIsAligned, std::uint32_t, std::int64_t> stride_bytes_;
};

/// Adds four columns of the terms, with `kLoadCount` independent loads of 16 bytes in flight.
template <class T, InputKind kInput, int kLoadCount>
__device__ Quad<T> sum_quad(const SegmentSumInput& input, const TermList& list, int column) {
  if (list.count == 0 || column >= static_cast<int>(input.dim)) return {};
  using Reader = TermReader<T, kInput>;
  const Reader reader(input, list, column);
  const auto first_index = reader.load_first_index(0);
  const auto first = reader.load_term(first_index);
  if (list.count == 1) return reader.get_value(first);
  const auto second = reader.load_term(reader.load_first_index(1));

  // Loads past the last term repeat an earlier one, which hits the cache and needs no branch.
  constexpr int kBatchSize = kLoadCount * sizeof(float) / sizeof(T);
  std::array<typename Reader::Index, kBatchSize> indices;
  indices.fill(first_index);
  reader.load_indices(2, indices);
  Quad<T> sum = reader.get_value(first);
  add_quad(sum, reader.get_value(second));
#pragma unroll 1
  for (std::uint32_t first_term = 2; first_term < list.count; first_term += kBatchSize) {
    std::array<typename Reader::Term, kBatchSize> terms;
#pragma unroll
    for (int k = 0; k < kBatchSize; ++k) terms[k] = reader.load_term(indices[k]);
    reader.load_indices(first_term + kBatchSize, indices);
    const int remaining_count = static_cast<int>(list.count - first_term);
#pragma unroll
    for (int k = 0; k < kBatchSize; ++k) {
      if (k < remaining_count) add_quad(sum, reader.get_value(terms[k]));
    }
  }
  return sum;
}

}  // namespace gradshard::detail::gpu
