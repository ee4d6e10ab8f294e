#pragma once

#include <gradshard/gpu_transport.h>

#include <array>
#include <span>
#include <string>

namespace gradshard::detail {

/// One rank's input to the selection of a GPU transport.
struct GpuCapabilities {
  std::array<char, 16> gpu_uuid{};
  bool has_gpu = false;
  bool has_cuda_aware_mpi = false;
  int nccl_version = 0;          ///< As ncclGetVersion reports it, or 0 if NCCL is not loaded.
  bool has_nccl_failed = false;  ///< Failed to connect to the other ranks.
};

struct GpuChoice {
  GpuTransport transport;
  std::string reason;
};

/// Returns `option`, or the value of GRADSHARD_GPU_TRANSPORT if `option` is automatic.
GpuTransport get_requested_gpu_transport(GpuTransport option);

/// Returns a string such as "2.28.9".
std::string format_nccl_version(int version);

/// Whether the selection depends on the ranks' NCCL. If not, no rank needs to load it.
bool is_nccl_candidate(GpuTransport requested, std::span<const GpuCapabilities> ranks);

/// Throws DeviceError if a rank does not support the `requested` transport.
GpuChoice choose_gpu_transport(GpuTransport requested, std::span<const GpuCapabilities> ranks);

}  // namespace gradshard::detail
