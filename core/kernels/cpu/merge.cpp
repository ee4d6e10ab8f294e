#include <array>

#include "core/base/dtypes.h"
#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/row_sums.h"
#include "core/kernels/cpu/running_sum.h"
#include "core/kernels/cpu/short_segment_reducer.h"

namespace gradshard::detail::cpu {
namespace {

template <class T, class Dim>
struct StoreSumSink {
  T* out;
  Dim dim;
  RowWriter writer;

  const void* get_address(std::int64_t /*row*/) const { return out; }
  void prefetch_row(std::int64_t row) const { writer.prefetch_row(out + row * dim, dim); }
  void consume_sum(std::int64_t row, const T* sum) const {
    writer.write_row(out + row * dim, sum, dim);
  }
};

/// Equivalent to `sum_terms`, optimised for the many terms of a hot row's chunk.
template <class T, class Dim>
void sum_inputs(const SegmentSumInput& input, const SegmentRange& terms, Dim dim, T* out) {
  const std::int64_t row_bytes = dim * sizeof(T);
  const std::uint32_t first = terms.start + terms.first;
  dispatch_running_sum(dim, out, -T{0}, [&](auto sum) {
    for (std::uint32_t i = first; i < first + terms.count; ++i) {
      prefetch_bytes(input.get_input<T>(std::min(i + get_prefetch_distance(row_bytes),
                                                 input.segments.id_count - 1)),
                     row_bytes);
      sum.add_row(input.get_input<T>(i));
    }
    sum.store_sum(out);
  });
}

template <class T>
const T* sum_weighted_terms(const SegmentSumInput& input, const SegmentRange& terms,
                            std::int64_t dim, T* sum) {
  if (!input.has_weights(terms)) return sum_terms(input, terms, dim, sum);
  std::fill_n(sum, dim, -T{0});
  for (std::uint32_t index = 0; index < terms.count; ++index) {
    const T* term = input.get_term<T>(terms, index);
    const auto weight = static_cast<T>(input.get_weight(terms, index));
#pragma omp simd
    for (std::int64_t column = 0; column < dim; ++column) sum[column] += weight * term[column];
  }
  return sum;
}

void merge_weighted(const CpuKernelContext& context, const MergeKernelArgs& args) {
  sum_hot_rows(context, args.input, DType::float32);
  const std::int64_t moved_bytes =
      estimate_row_bytes(args.input.segments.id_count, args.input.dim * 4);
  context.thread_pool.for_each_range(
      args.input.segments.get_row_count(), moved_bytes, [&](auto begin, auto end) {
        dispatch_dim<float>(context.isa, args.input.dim, [&](auto dim) {
          const SegmentSumInput input = args.input;
          for (auto row = static_cast<std::uint32_t>(begin); row < end; ++row) {
            float* out = static_cast<float*>(args.out) + row * std::int64_t{dim};
            const float* sum =
                sum_weighted_terms(input, get_final_terms(input.segments, row), dim, out);
            if (sum != out) std::memcpy(out, sum, dim * sizeof(float));
          }
        });
      });
}

template <class T>
void sum_level(const CpuKernelContext& context, const SegmentSumInput& shared_input, int level) {
  const std::uint32_t id_count = shared_input.segments.id_count;
  const std::int64_t moved_bytes =
      estimate_row_bytes(get_term_count(level - 1, id_count), shared_input.dim * sizeof(T));
  context.thread_pool.for_each_range(
      get_slot_count(level, id_count), moved_bytes, [&](auto begin, auto end) {
        dispatch_dim<T>(context.isa, shared_input.dim, [&](auto dim) {
          const SegmentSumInput input = shared_input;
          const Segments& segments = input.segments;
          std::uint32_t row = segments.find_row(get_slot_position(level, begin));
          for (auto slot = static_cast<std::uint32_t>(begin); slot < end; ++slot) {
            while (row < segments.get_row_count() &&
                   segments.starts[row + 1] <= get_slot_position(level, slot))
              ++row;
            const SegmentRange terms = get_slot_chunk(segments, level, slot, row);
            if (terms.count == 0) continue;
            T* partial = input.get_partial<T>(level, slot);
            if (terms.level == 0 && input.weights == nullptr) {
              sum_inputs(input, terms, dim, partial);
              continue;
            }
            const T* sum = sum_weighted_terms(input, terms, dim, partial);
            if (sum != partial) std::memcpy(partial, sum, dim * sizeof(T));
          }
        });
      });
}

/// Sums `count` terms from `first` in the order of sum_tree.h, without storing the levels.
template <class T, class GetTerm>
T sum_as_tree(const GetTerm& get_term, std::uint32_t first, std::uint32_t count) {
  T sum = -T{0};
  if (const int level = get_top_level(count); level > 0) {
    const std::uint32_t width = 1U << (kFanInBits * level);
    std::uint32_t offset = 0;
    for (; level == 1 && count - offset >= 4 * kFanIn; offset += 4 * kFanIn) {
      std::array<T, 4> chunks{-T{0}, -T{0}, -T{0}, -T{0}};
      for (std::size_t i = first + offset; i < first + offset + kFanIn; ++i) {
        for (std::size_t chunk = 0; chunk < 4; ++chunk)
          chunks[chunk] += get_term(i + chunk * kFanIn);
      }
      for (const T chunk : chunks) sum += chunk;
    }
    for (; offset < count; offset += width)
      sum += sum_as_tree<T>(get_term, first + offset, std::min(width, count - offset));
    return sum;
  }
  for (std::size_t i = first; i < first + count; ++i) sum += get_term(i);
  return sum;
}

/// For `dim == 1`, where the loops over columns would cost more than the additions.
template <class T>
void merge_scalars(const SegmentSumInput input, std::int64_t begin, std::int64_t end, T* out) {
  const auto* values = static_cast<const T*>(input.values);
  const std::uint32_t* starts = input.segments.starts;
  if (input.segments.order == nullptr) {
    const ShortSegmentReducer<T, std::uint32_t> reducer{values, input.segments.id_count, starts, 0,
                                                        -T{0}};
    return reducer.sum_segments(begin, end, out, [=](std::int64_t row) {
      return sum_as_tree<T>([=](std::size_t i) { return values[i]; }, starts[row],
                            starts[row + 1] - starts[row]);
    });
  }
  const auto get_term = [=](std::size_t i) {
    return values[input.segments.order[i] * input.stride];
  };
  for (std::int64_t row = begin; row < end; ++row) {
    const std::uint32_t count = starts[row + 1] - starts[row];
    // Most rows have one or two terms, and a branch between the two would be unpredictable.
    const std::array<T, 2> second{-T{0}, get_term(starts[row + 1] - 1)};
    out[row] = count <= 2 ? get_term(starts[row]) + second[count - 1]
                          : sum_as_tree<T>(get_term, starts[row], count);
  }
}

}  // namespace

void sum_hot_rows(const CpuKernelContext& context, const SegmentSumInput& input, DType dtype) {
  // Every other row of a plan has at least one occurrence.
  const Segments& segments = input.segments;
  const std::uint32_t max_occurrence_count =
      segments.id_count - (segments.order != nullptr ? segments.get_row_count() - 1 : 0);
  dispatch_value_type(dtype, [&]<class T>(T) {
    for (int level = 1;
         level <= std::min(input.get_level_count(), get_top_level(max_occurrence_count)); ++level) {
      sum_level<T>(context, input, level);
    }
  });
}

void merge_rows(const CpuKernelContext& context, const MergeKernelArgs& args, DType dtype) {
  if (args.input.weights != nullptr) return merge_weighted(context, args);
  dispatch_value_type(dtype, [&]<class T>(T) {
    const Segments& segments = args.input.segments;
    if (args.input.dim == 1) {
      return context.thread_pool.for_each_range(
          segments.get_row_count(), segments.id_count * std::int64_t{8}, [&](auto begin, auto end) {
            run_vectorized(context.isa, [&] {
              merge_scalars(args.input, begin, end, static_cast<T*>(args.out));
            });
          });
    }
    for_each_sum<T>(context, args.input, dtype, nullptr, [&]<class Dim>(Dim dim) {
      return StoreSumSink<T, Dim>{
          static_cast<T*>(args.out), dim,
          RowWriter(args.out, args.input.segments.get_row_count(), dim * sizeof(T))};
    });
  });
}

}  // namespace gradshard::detail::cpu
