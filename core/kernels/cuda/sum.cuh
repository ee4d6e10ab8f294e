// The segmented sum of merge and update, in one launch. Phase 0 sums the chunks of rows that have
// more than kFanIn occurrences; the thread group that completes a row's last chunk finishes that
// row. Phase 1 finishes all other rows. Both add in the order of core/embedding/sum_tree.h.
#pragma once

#include <iterator>
#include <ranges>

#include "core/kernels/cuda/row_thread_group.cuh"
#include "core/kernels/cuda/term_list.cuh"
#include "core/kernels/kernel_args.h"

namespace gradshard::detail::gpu {

inline constexpr int kHotRowPhase = 0;

/// The assumptions that one kernel is compiled for.
template <class T, InputKind kInput, bool kHasBlockGroups>
struct SumVariant {
  using Value = T;
  using RowGroup = RowThreadGroup<kHasBlockGroups>;
  static constexpr bool kIsAligned = kInput != InputKind::general;
  static constexpr int kMaxBlockThreadCount =
      kHasBlockGroups ? kMaxRowGroupSize : kBlockThreadCount;
  static constexpr bool kLoopsOverColumns = kHasBlockGroups && !kIsAligned;
  static constexpr int kLoadCount = 4;
  /// Summing a chunk keeps no table row in registers, which leaves registers for more loads.
  static constexpr int kChunkLoadCount = kInput == InputKind::plain ? 8 : 4;

  template <int kLoads = kLoadCount>
  __device__ static Quad<T> sum_terms(const SegmentSumInput& input, const TermList& list,
                                      int column) {
    return sum_quad<T, kInput, kLoads>(input, list, column);
  }

  template <int kLoads = kLoadCount>
  __device__ static void store_sum(const SegmentSumInput& input, const RowGroup& group,
                                   const TermList& list, T* row) {
    const int dim = static_cast<int>(input.dim);
#pragma unroll 1
    for (int column = group.get_first_column(); column < dim; column += group.get_column_stride()) {
      store_quad<kIsAligned>(row, column, dim, sum_terms<kLoads>(input, list, column));
      if (!kLoopsOverColumns) break;
    }
  }
};

/// The InputKind of the narrowest variant that can sum this input.
inline InputKind choose_input_kind(const SegmentSumInput& input) {
  return input.dim > kMaxBlockRowDim ? InputKind::general : get_input_kind(input);
}

inline bool needs_block_groups(const SegmentSumInput& input) { return input.dim > kMaxWarpRowDim; }

/// Kernel arguments, and a zeroed arrival counter for each slot of their partial sums.
template <class Args>
struct CountedArgs {
  Args args;
  std::uint32_t* arrival_counts = nullptr;
};

template <class Args>
using SumBatch = Batch<CountedArgs<Args>, 2>;

/// Sums one chunk of level 0, and each higher chunk whose last term this group writes. Returns the
/// row's final terms if it wrote the last of them, and otherwise an empty list.
template <class Variant>
__device__ TermList sum_hot_chunks(const SegmentSumInput& input, std::uint32_t* arrival_counts,
                                   const typename Variant::RowGroup& group,
                                   const SegmentRange& chunk, std::uint32_t occurrence_count) {
  TermList list = load_input_terms(input, chunk.start + chunk.first, chunk.count);
  bool is_active = chunk.count > 0;
  std::uint32_t term = chunk.first / kFanIn;
  std::uint32_t first_slot = 0;
#pragma unroll 1
  for (int level = 1; is_true_in_any_lane(is_active); ++level) {
    auto* partials = static_cast<Variant::Value*>(input.partials);
    const std::uint32_t slot = first_slot + get_term_slot(level, chunk.start, term);
    if (is_active) {
      Variant::template store_sum<Variant::kChunkLoadCount>(input, group, list,
                                                            partials + slot * input.dim);
    }
    const std::uint32_t first_sibling = term / kFanIn * kFanIn;
    const std::uint32_t sibling_slot =
        first_slot + get_term_slot(level, chunk.start, first_sibling);
    const std::uint32_t term_count = get_term_count(level, occurrence_count);
    const std::uint32_t sibling_count = min(term_count - first_sibling, std::uint32_t{kFanIn});
    const bool is_last = group.arrive_at(arrival_counts + sibling_slot, sibling_count, is_active);
    if (is_active) {
      const std::uint32_t even_slot = sibling_slot / 2 * 2;
      list = {even_slot, is_last ? sibling_count : 0, {sibling_slot, even_slot + 2}, true};
      is_active = is_last && term_count > kFanIn;
    }
    term /= kFanIn;
    first_slot += get_slot_count(level, input.segments.id_count);
  }
  list.is_partial = true;  // As a constant, it removes the code for input terms from the caller.
  return list;
}

/// Calls `finish_row(group, key, list)` once for each row of `input` that has terms, where `key` is
/// `load_key(row)`. Whole warps call it; a group without a row passes kNoRow and an empty list.
template <class Variant, class LoadKey, class FinishRow>
__device__ void for_each_row(const SegmentSumInput& input, std::uint32_t* arrival_counts,
                             const SubGrid& grid, const LoadKey& load_key,
                             const FinishRow& finish_row) {
  const Segments& segments = input.segments;
  const typename Variant::RowGroup group(input.dim, grid);

  if (grid.phase == kHotRowPhase) {
    const std::uint32_t window_count = get_slot_count(1, segments.id_count) / 2;
#pragma unroll 1
    for (std::uint32_t index = group.get_first_row(); is_true_in_any_lane(index < 2 * window_count);
         index += group.get_row_stride()) {
      // Even slots are mostly in use and odd ones mostly not, so each kind shares its warps.
      const std::uint32_t slot = index < window_count ? 2 * index : 2 * (index - window_count) + 1;
      const std::uint32_t row =
          WarpRowGroup(input.dim, grid).find_row(segments, get_slot_position(1, slot));
      const SegmentRange chunk = get_slot_chunk(segments, 1, slot, row);
      const TermList list =
          sum_hot_chunks<Variant>(input, arrival_counts, group, chunk,
                                  chunk.count > 0 ? segments.get_start(row + 1) - chunk.start : 1);
      if (is_true_in_any_lane(list.count > 0))
        finish_row(group, list.count > 0 ? load_key(row) : kNoRow, list);
    }
    return;
  }

  const std::uint32_t row_count = segments.get_row_count();
  const std::uint32_t stride = group.get_row_stride();
  const auto load_range = [&](std::uint32_t row) {
    return row < row_count ? uint2{segments.get_start(row), segments.get_start(row + 1)} : uint2{};
  };
  const auto load_list = [&](uint2 range) {
    const std::uint32_t count = range.y - range.x;
    return load_input_terms(input, range.x, count <= kFanIn ? count : 0);
  };
  std::uint32_t row = group.get_first_row();
  uint2 next_range = load_range(row + stride);
  TermList list = load_list(load_range(row));
  std::int64_t key = list.count > 0 ? load_key(row) : kNoRow;
#pragma unroll 1
  for (; is_true_in_any_lane(row < row_count); row += stride) {
    const TermList next_list = load_list(next_range);
    const std::int64_t next_key = next_list.count > 0 ? load_key(row + stride) : kNoRow;
    next_range = load_range(row + 2 * stride);
    finish_row(group, key, list);
    list = next_list;
    key = next_key;
  }
}

/// Launches `choose_function(args)`, a kernel that calls `for_each_row`, for each of `args_list`.
template <class Args, class ChooseFunction>
void launch_sums(std::span<const Args> args_list, const ChooseFunction& choose_function,
                 const Tensor& arrival_counts, cudaStream_t stream) {
  const auto count_group_threads = [](const SegmentSumInput& input) {
    return needs_block_groups(input) ? BlockRowGroup::count_threads(1, input.dim)
                                     : WarpRowGroup::count_threads(1, input.dim);
  };
  const auto choose_kernel = [&](const Args& args) {
    const bool is_block = needs_block_groups(args.input);
    return make_kernel(choose_function(args),
                       is_block ? count_group_threads(args.input) : kBlockThreadCount);
  };
  auto* next_count = static_cast<std::uint32_t*>(arrival_counts.mutable_raw());
  const auto attach_counts = [&](const Args& args) {
    return CountedArgs<Args>{
        args, std::exchange(next_count, next_count + args.input.get_partial_row_count())};
  };

  // Only the GPU knows the number of distinct rows, so a group for each id would mostly be idle.
  constexpr std::int64_t kTargetThreadCount = 512 << 10;
  std::int64_t thread_count = 0;
  for (const Args& args : args_list)
    thread_count += args.input.segments.capacity * count_group_threads(args.input);
  const std::int64_t rows_per_group = thread_count / kTargetThreadCount + 1;
  const auto count_threads = [&](const CountedArgs<Args>& counted, int phase) -> std::int64_t {
    const SegmentSumInput& input = counted.args.input;
    if (phase != kHotRowPhase)
      return (input.segments.capacity + rows_per_group - 1) / rows_per_group *
             count_group_threads(input);
    return input.get_level_count() > 0
               ? get_slot_count(1, input.segments.id_count) * count_group_threads(input)
               : 0;
  };

  for (auto args = args_list.begin(); args != args_list.end(); ++args) {
    const auto kernel = choose_kernel(*args);
    const auto has_kernel = [&](const Args& other) { return choose_kernel(other) == kernel; };
    // A backward search stops at the kernel's previous use, so the loop is linear.
    if (std::any_of(std::make_reverse_iterator(args), args_list.rend(), has_kernel)) continue;
    launch_batches(kernel, std::views::filter(args_list, has_kernel), attach_counts, count_threads,
                   stream);
  }
}

}  // namespace gradshard::detail::gpu
