#include "tests/worker/cuda_call_counter.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <mutex>
#include <string_view>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the linker's names
extern "C" {
decltype(cudaSetDevice) __real_cudaSetDevice;
decltype(dlopen) __real_dlopen;
decltype(dlsym) __real_dlsym;
}

namespace gradshard {
namespace {

enum class CallKind : std::uint8_t { launch, wait, other };

std::mutex mutex;
CudaCallCounts counts;
bool has_queued_work = false;
bool is_driver_replaced = false;

cudaError_t record_call(CallKind kind, cudaError_t status) {
  int device_index = 0;
  cudaGetDevice(&device_index);
  const std::scoped_lock lock(mutex);
  counts.context_mask |= std::uint64_t{1} << device_index;
  if (kind == CallKind::launch) ++counts.launch_count;
  if (kind == CallKind::wait && status == cudaSuccess && std::exchange(has_queued_work, false))
    ++counts.wait_count;
  has_queued_work |= kind == CallKind::launch;
  return status;
}

// Replaces the driver's function. It reports only the contexts used since the last reset.
CUresult get_context_state(CUdevice device, unsigned* /*flags*/, int* is_active) {
  const std::scoped_lock lock(mutex);
  *is_active = static_cast<int>(counts.context_mask >> device & 1);
  return CUDA_SUCCESS;
}

}  // namespace

void replace_driver_contexts() { is_driver_replaced = true; }

CudaCallCounts consume_cuda_call_counts() {
  const std::scoped_lock lock(mutex);
  return std::exchange(counts, {});
}

// tests/CMakeLists.txt lists the wrapped functions too.
#define WRAP(name, kind, parameters, arguments)                  \
  extern "C" cudaError_t __real_##name parameters;               \
  extern "C" cudaError_t __wrap_##name parameters {              \
    return record_call(CallKind::kind, __real_##name arguments); \
  }

// clang-format off
WRAP(cudaLaunchKernelExC, launch, (const cudaLaunchConfig_t* a, const void* b, void** c), (a, b, c))
WRAP(cudaLaunchKernel, launch, (const void* a, dim3 b, dim3 c, void** d, size_t e, cudaStream_t f), (a, b, c, d, e, f))
WRAP(__cudaLaunchKernel, launch, (void* a, dim3 b, dim3 c, void** d, size_t e, cudaStream_t f), (a, b, c, d, e, f))
WRAP(cudaMemsetAsync, launch, (void* a, int b, size_t c, cudaStream_t d), (a, b, c, d))
WRAP(cudaStreamSynchronize, wait, (cudaStream_t a), (a))
WRAP(cudaStreamQuery, wait, (cudaStream_t a), (a))
WRAP(cudaEventSynchronize, wait, (cudaEvent_t a), (a))
WRAP(cudaEventQuery, wait, (cudaEvent_t a), (a))
WRAP(cudaDeviceSynchronize, wait, (), ())
WRAP(cudaFree, wait, (void* a), (a))
WRAP(cudaFreeHost, wait, (void* a), (a))
WRAP(cudaMalloc, other, (void** a, size_t b), (a, b))
WRAP(cudaMallocHost, other, (void** a, size_t b), (a, b))
WRAP(cudaEventCreateWithFlags, other, (cudaEvent_t* a, unsigned b), (a, b))
WRAP(cudaEventDestroy, other, (cudaEvent_t a), (a))
WRAP(cudaStreamDestroy, other, (cudaStream_t a), (a))
WRAP(cudaPointerGetAttributes, other, (cudaPointerAttributes* a, const void* b), (a, b))
// clang-format on

extern "C" {

decltype(cudaMemcpyAsync) __real_cudaMemcpyAsync;
decltype(cudaStreamWaitEvent) __real_cudaStreamWaitEvent;

// A copy to pageable memory blocks.
cudaError_t __wrap_cudaMemcpyAsync(void* destination, const void* source, size_t bytes,
                                   cudaMemcpyKind kind, cudaStream_t stream) {
  cudaPointerAttributes attributes{};
  __real_cudaPointerGetAttributes(&attributes, destination);
  const cudaError_t status = record_call(
      CallKind::launch, __real_cudaMemcpyAsync(destination, source, bytes, kind, stream));
  return attributes.type == cudaMemoryTypeUnregistered ? record_call(CallKind::wait, status)
                                                       : status;
}

// NCCL's kernels are not launched through this runtime, but are waited for through an event.
cudaError_t __wrap_cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  const cudaError_t status = __real_cudaStreamWaitEvent(stream, event, flags);
  const std::scoped_lock lock(mutex);
  has_queued_work = true;
  return status;
}

cudaError_t __wrap_cudaSetDevice(int index) {
  return record_call(CallKind::other, __real_cudaSetDevice(index));
}

// A simulated GPU has no driver library, so the program itself replaces it.
void* __wrap_dlopen(const char* path, int flags) {
  void* library = __real_dlopen(path, flags);
  const bool is_driver = path != nullptr && std::string_view(path) == "libcuda.so.1";
  return library == nullptr && is_driver && is_driver_replaced ? __real_dlopen(nullptr, flags)
                                                               : library;
}

void* __wrap_dlsym(void* library, const char* name) {
  if (!is_driver_replaced) return __real_dlsym(library, name);
  if (std::string_view(name) == "cuDevicePrimaryCtxGetState")
    return reinterpret_cast<void*>(get_context_state);
  return __real_dlsym(library, name);
}
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

}  // namespace gradshard
