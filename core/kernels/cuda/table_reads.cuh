#pragma once

#include "core/kernels/cuda/quad.cuh"
#include "core/kernels/kernel_args.h"

namespace gradshard::detail::gpu {

template <class T>
__device__ const T* get_row(const GatherKernelArgs& args, std::int64_t slot) {
  return reinterpret_cast<const T*>(args.matrix + slot * args.stride);
}

/// Writes `id` to `args.ids_copy`, if that is set, and reports it if it is out of range.
__device__ inline void record_id(const GatherKernelArgs& args, std::uint32_t position,
                                 std::int64_t id, InvalidIndex* invalid_index) {
  if (args.ids_copy != nullptr) args.ids_copy[position] = id;
  if (!is_index_in_range(id, args.row_count))
    invalid_index->report_index(args.table_index, position, id);
}

/// Whether `args.matrix` and `args.out` both consist of aligned quads.
inline bool has_aligned_rows(const GatherKernelArgs& args) {
  const std::int64_t stride = args.stride * (is_half_type(args.dtype) ? 2 : 1);
  return has_aligned_quads(args.matrix, args.dtype, stride, args.dim) &&
         has_aligned_quads(args.out, args.out_dtype, args.bags.out_stride, args.dim);
}

}  // namespace gradshard::detail::gpu
