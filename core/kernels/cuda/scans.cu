#include <thrust/iterator/counting_iterator.h>

#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/launch.cuh"

namespace gradshard::detail::gpu {

void launch_prefix_sums(std::int64_t* values, std::int64_t count, MemoryPool& pool, Stream stream) {
  if (count == 0) return;
  run_cub(pool, "computing prefix sums", [=](void* scratch, std::size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, values, values, count, stream);
  });
}

void launch_select_flagged(const std::int64_t* flags, std::int64_t count, std::int64_t* positions,
                           std::int64_t* selected_count, MemoryPool& pool, Stream stream) {
  run_cub(pool, "selecting flagged entries", [=](void* scratch, std::size_t& bytes) {
    return cub::DeviceSelect::Flagged(scratch, bytes, thrust::counting_iterator<std::int64_t>(0),
                                      flags, positions, selected_count, count, stream);
  });
}

}  // namespace gradshard::detail::gpu
