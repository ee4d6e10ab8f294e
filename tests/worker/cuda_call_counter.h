#pragma once

#include <cstdint>

// The linker routes this program's calls of the CUDA runtime through cuda_call_counter.cpp.

namespace gradshard {

struct CudaCallCounts {
  int launch_count = 0;  ///< Kernels, copies and memsets.
  /// Calls that block until the GPU has done work, and polls that end with it.
  int wait_count = 0;
  /// A bit for each GPU on which a call has needed a context.
  std::uint64_t context_mask = 0;
};

/// From now on, the driver reports the contexts of `context_mask`. CUDA must have started.
void replace_driver_contexts();

/// Returns the process's counts, and resets them.
CudaCallCounts consume_cuda_call_counts();

}  // namespace gradshard
