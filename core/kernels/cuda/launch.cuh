#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "core/base/host_device.h"
#include "core/kernels/cuda/api.h"
#include "core/tensor/memory_pool.h"

namespace gradshard::detail::gpu {

inline constexpr int kBlockThreadCount = 128;

/// The second argument of `__launch_bounds__` that caps a thread at `register_count` registers.
constexpr int get_min_block_count(int register_count, int block_thread_count = kBlockThreadCount) {
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000
  constexpr int kMaxResidentThreadCount = 2048;
#else
  constexpr int kMaxResidentThreadCount = 1024;
#endif
  return std::min(65536 / register_count, kMaxResidentThreadCount) / block_thread_count;
}

GRADSHARD_HOST_DEVICE inline int count_bits(std::uint32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(static_cast<int>(value));
#else
  return static_cast<int>(std::bit_width(value));
#endif
}

/// The threads that work on one phase of one table. They loop with stride `thread_count`.
struct SubGrid {
  int args_index;
  int phase;
  std::uint32_t thread_index;
  std::uint32_t thread_count;
};

/// The arguments of many tables as one kernel parameter, so one launch serves them without a copy.
/// Each table has as many blocks as its size needs, and all blocks of phase 0 are scheduled first.
template <class Args, int kPhaseCount = 1>
struct Batch {
  static constexpr int kMaxBytes = 8000;  // Arguments over 4 KiB need CUDA 12.1.
  static constexpr int kCapacity = kMaxBytes / (sizeof(Args) + sizeof(int) * kPhaseCount);

  __device__ SubGrid locate_block() const {
    int range = 0;
    for (int end = kPhaseCount * args_count; end - range > 1;) {
      const int middle = (range + end) / 2;
      (first_blocks[middle] <= blockIdx.x ? range : end) = middle;
    }
    const int phase = kPhaseCount > 1 && range >= args_count ? 1 : 0;
    return {range - phase * args_count, phase,
            (blockIdx.x - first_blocks[range]) * blockDim.x + threadIdx.x,
            (first_blocks[range + 1] - first_blocks[range]) * blockDim.x};
  }

  int args_count = 0;
  std::array<std::uint32_t, kPhaseCount * kCapacity + 1> first_blocks{};
  std::array<Args, kCapacity> args_list;
};

/// Copies a block-uniform value to shared memory, to save registers. Valid after `__syncthreads`.
template <class T>
__device__ const T& copy_to_shared(const T& value) {
  __shared__ std::array<std::uint64_t, sizeof(T) / 8> words;
  static_assert(sizeof words == sizeof(T) && sizeof(T) / 8 <= 32);
  if (threadIdx.x < sizeof(T) / 8)
    words[threadIdx.x] = reinterpret_cast<const std::uint64_t*>(&value)[threadIdx.x];
  return *reinterpret_cast<const T*>(words.data());
}

/// The loop stride of kernels without a batch.
__device__ inline std::int64_t get_grid_thread_count() {
  return std::int64_t{gridDim.x} * kBlockThreadCount;
}
__device__ inline std::int64_t get_grid_thread_index() {
  return std::int64_t{blockIdx.x} * kBlockThreadCount + threadIdx.x;
}

template <class... Parameters>
struct Kernel {
  void (*function)(Parameters...) = nullptr;
  int block_thread_count = kBlockThreadCount;

  bool operator==(const Kernel&) const = default;

  std::uint32_t count_blocks(std::int64_t thread_count) const {
    constexpr std::int64_t kMaxThreadCount = 1 << 30;  // For 32-bit indices.
    return (std::min(thread_count, kMaxThreadCount) + block_thread_count - 1) / block_thread_count;
  }

  template <class... Arguments>
  void launch(std::uint32_t block_count, cudaStream_t stream, const Arguments&... arguments) const {
    if (block_count == 0) return;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(block_count);
    config.blockDim = dim3(block_thread_count);
    config.stream = stream;
    check_status(cudaLaunchKernelEx(&config, function, arguments...), "launching a kernel");
  }
};

template <class... Parameters>
Kernel<Parameters...> make_kernel(void (*function)(Parameters...),
                                  int block_thread_count = kBlockThreadCount) {
  return {function, block_thread_count};
}

/// Launches `kernel(batch, arguments...)` for all of `args_list`. `convert` maps each element, in
/// order, to the kernel's type, and `count_threads(args, phase)` sizes its grid.
template <class Args, int kPhaseCount, class... Parameters, class ArgsList, class Convert,
          class CountThreads, class... Arguments>
void launch_batches(const Kernel<Batch<Args, kPhaseCount>, Parameters...>& kernel,
                    ArgsList&& args_list, Convert convert, const CountThreads& count_threads,
                    cudaStream_t stream, const Arguments&... arguments) {
  for (auto next = args_list.begin(); next != args_list.end();) {
    Batch<Args, kPhaseCount> batch;
    for (; next != args_list.end() && batch.args_count < batch.kCapacity; ++next)
      batch.args_list[batch.args_count++] = convert(*next);
    const int range_count = kPhaseCount * batch.args_count;
    for (int range = 0; range < range_count; ++range) {
      const std::int64_t thread_count =
          count_threads(batch.args_list[range % batch.args_count], range / batch.args_count);
      batch.first_blocks[range + 1] = batch.first_blocks[range] + kernel.count_blocks(thread_count);
    }
    kernel.launch(batch.first_blocks[range_count], stream, batch, arguments...);
  }
}

/// Calls one of CUB's algorithms twice: first for the size of its scratch, then to run.
template <class Algorithm>
void run_cub(MemoryPool& pool, const char* operation, const Algorithm& algorithm) {
  std::size_t bytes = 0;
  check_status(algorithm(nullptr, bytes), operation);
  const Tensor scratch = pool.allocate_tensor({static_cast<std::int64_t>(bytes)}, DType::byte);
  check_status(algorithm(scratch.mutable_raw(), bytes), operation);
}

}  // namespace gradshard::detail::gpu
