#pragma once

#include <cstdint>

#include "core/embedding/sum_tree.h"
#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/rows.h"
#include "core/kernels/cpu/sequential_scan_plan.h"

// The segmented sum that merge and update share. It passes each row's sum to a sink, which has
//
//   const void* get_address(std::int64_t key), the first byte that `consume_sum` will read
//   void prefetch_row(std::int64_t key), called a few rows earlier
//   void consume_sum(std::int64_t key, const T* sum).

namespace gradshard::detail::cpu {

template <class T>
void add_rows(T* sum, const T* first, const T* second, std::int64_t dim) {
#pragma omp simd
  for (std::int64_t column = 0; column < dim; ++column)
    sum[column] = first[column] + second[column];
}

/// Sums `terms`, prefetching the input in plan order. Returns `scratch`, or the only term.
template <class T>
const T* sum_terms(const SegmentSumInput& input, const SegmentRange& terms, std::int64_t dim,
                   T* scratch) {
  const std::int64_t row_bytes = dim * sizeof(T);
  const auto fetch_term = [&](std::uint32_t index) {
    const std::uint32_t ahead =
        terms.start + terms.first + index + get_prefetch_distance(row_bytes);
    if (terms.level == 0 && ahead < input.segments.id_count)
      prefetch_bytes(input.get_input<T>(ahead), row_bytes);
    return input.get_term<T>(terms, index);
  };
  const T* sum = fetch_term(0);
  for (std::uint32_t index = 1; index < terms.count; ++index) {
    add_rows(scratch, sum, fetch_term(index), dim);
    sum = scratch;
  }
  return sum;
}

template <class T, class Sink>
void sum_row_by_row(const SegmentSumInput input, std::int64_t dim, const std::int64_t* keys,
                    std::uint32_t begin, std::uint32_t end, T* scratch, Sink& sink) {
  const auto get_key = [=](std::uint32_t row) { return keys != nullptr ? keys[row] : row; };
  const std::uint32_t distance = get_prefetch_distance(2 * dim * sizeof(T));
  for (std::uint32_t row = begin; row < std::min(begin + distance, end); ++row) {
    sink.prefetch_row(get_key(row));
  }
  for (std::uint32_t row = begin; row < end; ++row) {
    prefetch_pages<8>(row + distance, end, dim * sizeof(T),
                      [&](auto ahead) { return sink.get_address(get_key(ahead)); });
    if (row + distance < end) sink.prefetch_row(get_key(row + distance));
    const SegmentRange terms = get_final_terms(input.segments, row);
    if (terms.count > 0) sink.consume_sum(get_key(row), sum_terms(input, terms, dim, scratch));
  }
}

template <class T, class Sink>
void sum_by_sequential_scan(const SegmentSumInput input, std::int64_t dim,
                            const SequentialScanPlan& scan_plan, Sink& sink) {
  const auto* targets = static_cast<const std::int64_t*>(scan_plan.targets.raw());
  T* accumulators = static_cast<T*>(scan_plan.accumulators.mutable_raw());

  const std::int64_t input_count = input.segments.id_count;
  const std::int64_t term_count = scan_plan.targets.numel();
  const std::int64_t distance = get_prefetch_distance(dim * sizeof(T));
  const T* rows = static_cast<const T*>(input.values);
  std::int64_t stride = input.stride;
  for (std::int64_t i = 0, offset = 0; i < term_count; ++i, offset += stride) {
    // With `i < input_count`, GCC splits the loop and leaves the second half scalar.
    if (i == input_count) {
      rows = accumulators;
      stride = dim;
      offset = 0;
    }
    const T* term = rows + offset;
    // The hardware prefetcher stops at page boundaries.
    if (i + distance < input_count) prefetch_bytes(term + distance * stride, dim * sizeof(T));
    prefetch_pages<16>(i + distance, term_count, dim * sizeof(T), [&](auto ahead) {
      // The key is 0 for an accumulator.
      return sink.get_address((targets[ahead] >> 1) & -(targets[ahead] & 1));
    });
    const std::int64_t ahead = targets[std::min(i + distance, term_count - 1)];
    if ((ahead & 1) != 0) {
      sink.prefetch_row(ahead >> 1);
    } else {
      prefetch_bytes(accumulators + (ahead >> 1) * dim, dim * sizeof(T));
    }
    if ((targets[i] & 1) != 0) {
      sink.consume_sum(targets[i] >> 1, term);
    } else {
      T* sum = accumulators + (targets[i] >> 1) * dim;
      add_rows(sum, sum, term, dim);
    }
  }
}

/// Passes every row's sum to a sink from `make_sink(dim)`, which is called once per range of rows.
/// A row's key is `keys[row]`, or its index if `keys` is null. Both algorithms give identical bits.
template <class T, class MakeSink>
void for_each_sum(const CpuKernelContext& context, const SegmentSumInput& input, DType dtype,
                  const std::int64_t* keys, const MakeSink& make_sink) {
  if (context.thread_pool.get_thread_count() == 1) {
    if (const auto scan_plan = plan_sequential_scan(input, dtype, keys, context.memory_pool)) {
      return dispatch_dim<T>(context.isa, input.dim, [&](auto dim) {
        auto sink = make_sink(dim);
        sum_by_sequential_scan<T>(input, dim, *scan_plan, sink);
      });
    }
  }
  sum_hot_rows(context, input, dtype);
  const std::int64_t rows = input.segments.get_row_count();
  const std::int64_t moved_bytes =
      estimate_row_bytes(input.segments.id_count + rows, input.dim * sizeof(T));
  context.thread_pool.for_each_range(rows, moved_bytes, [&](auto begin, auto end) {
    T* scratch = static_cast<T*>(get_thread_scratch(ScratchPurpose::sum, input.dim * sizeof(T)));
    dispatch_dim<T>(context.isa, input.dim, [&](auto dim) {
      auto sink = make_sink(dim);
      sum_row_by_row(input, dim, keys, begin, end, scratch, sink);
    });
  });
}

}  // namespace gradshard::detail::cpu
