#pragma once

#include <cstdint>
#include <string>

namespace gradshard {

/// How the rows of tables in GPU memory are transferred between ranks.
enum class GpuTransport : std::uint8_t {
  /// NCCL if each rank has its own GPU, else CUDA-aware MPI if there is one, else pinned.
  automatic,
  nccl,
  cuda_aware_mpi,
  /// Through pinned host memory.
  pinned
};

std::string to_string(GpuTransport transport);

}  // namespace gradshard
