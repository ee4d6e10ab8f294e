#include <functional>

#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/row_thread_group.cuh"
#include "core/kernels/cuda/table_reads.cuh"

namespace gradshard::detail::gpu {
namespace {

constexpr int kRowsPerGroup = 4;

using RowIds = std::array<std::int64_t, kRowsPerGroup>;

/// Copies four columns of the rows for the ids from position `first` on.
template <class T, bool kIsAligned>
__device__ void copy_quads(const GatherKernelArgs& args, const RowIds& ids, std::uint32_t first,
                           int column, bool is_streaming) {
  const int dim = static_cast<int>(args.dim);
  std::array<Quad<T>, kRowsPerGroup> quads;
#pragma unroll
  for (int k = 0; k < kRowsPerGroup; ++k) {
    if (is_index_in_range(ids[k], args.row_count))
      quads[k] =
          load_quad<kIsAligned>(get_row<T>(args, args.placement.get_slot(ids[k])), column, dim);
  }
#pragma unroll
  for (int k = 0; k < kRowsPerGroup; ++k) {
    if (first + k >= args.id_count) continue;
    store_quad_as<kIsAligned>(args.out_dtype, args.out, (first + k) * args.dim, column, dim,
                              widen_quad(quads[k]), is_streaming);
  }
}

template <class T, bool kIsAligned>
__device__ void gather_table_rows(const GatherKernelArgs& args, const WarpRowGroup& group,
                                  InvalidIndex* invalid_index, bool is_streaming) {
  for (std::uint32_t first = group.get_first_row() * kRowsPerGroup; first < args.id_count;
       first += group.get_row_stride() * kRowsPerGroup) {
    RowIds ids;
#pragma unroll
    for (int k = 0; k < kRowsPerGroup; ++k) ids[k] = args.ids[min(first + k, args.id_count - 1)];
    for (int column = group.get_first_column(); column < static_cast<int>(args.dim);
         column += group.get_column_stride())
      copy_quads<T, kIsAligned>(args, ids, first, column, is_streaming);
    if (!group.is_leader()) continue;
#pragma unroll
    for (int k = 0; k < kRowsPerGroup; ++k) {
      if (first + k < args.id_count) record_id(args, first + k, ids[k], invalid_index);
    }
  }
}

template <bool kIsAligned>
__global__ void __launch_bounds__(kBlockThreadCount, get_min_block_count(64))
    gather_rows(const __grid_constant__ Batch<GatherKernelArgs> batch, InvalidIndex* invalid_index,
                bool is_streaming) {
  const SubGrid grid = batch.locate_block();
  const GatherKernelArgs& args = batch.args_list[grid.args_index];
  dispatch_weight_type(args.dtype, [&](auto zero) {
    gather_table_rows<decltype(zero), kIsAligned>(args, WarpRowGroup(args.dim, grid), invalid_index,
                                                  is_streaming);
  });
}

}  // namespace

void launch_gather(std::span<const GatherKernelArgs> args_list, InvalidIndex* invalid_index,
                   Stream stream) {
  // An output that is larger than the cache would only evict the table's hot rows from it.
  constexpr std::int64_t kMinStreamingBytes = 32 << 20;
  std::int64_t output_bytes = 0;
  for (const GatherKernelArgs& args : args_list)
    output_bytes += args.id_count * args.dim * size_of(args.out_dtype);
  const auto count_threads = [](const GatherKernelArgs& args, int /*phase*/) {
    return WarpRowGroup::count_threads((args.id_count + kRowsPerGroup - 1) / kRowsPerGroup,
                                       args.dim);
  };
  const bool is_aligned = std::ranges::all_of(args_list, has_aligned_rows);
  launch_batches(make_kernel(is_aligned ? gather_rows<true> : gather_rows<false>), args_list,
                 std::identity{}, count_threads, stream, invalid_index,
                 output_bytes >= kMinStreamingBytes);
}

}  // namespace gradshard::detail::gpu
