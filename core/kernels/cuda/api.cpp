#include "core/kernels/cuda/api.h"

#include <cuda.h>

#include <climits>

#include "core/base/shared_library.h"
#include "core/base/throw_error.h"
#include "core/kernels/cuda/runtime.h"

// A simulated CUDA runtime has no stream priorities and no driver library.
#pragma weak cudaStreamCreateWithPriority

namespace gradshard::detail::gpu {
namespace {

struct Driver {
  SharedLibrary library{"libcuda.so.1"};
  GRADSHARD_IMPORT(cuDevicePrimaryCtxGetState);
};

const Driver* find_driver() noexcept {
  static const Driver* const driver = [] -> const Driver* {
    try {
      static const Driver loaded_driver;
      return &loaded_driver;
    } catch (const Error&) {
      return nullptr;
    }
  }();
  return driver;
}

}  // namespace

void check_status(cudaError_t status, const char* operation) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Clears the error, which the caller's next check would otherwise see.
  throw_error<DeviceError>("CUDA failed while {}: {}", operation, cudaGetErrorString(status));
}

// cudaSetDevice creates a context, which uses about 0.5 GiB of that GPU's memory.
void DeviceScope::restore_device(int index) noexcept {
  const Driver* driver = find_driver();
  unsigned flags = 0;
  int has_context = 1;
  if (driver != nullptr) driver->cuDevicePrimaryCtxGetState(index, &flags, &has_context);
  if (has_context != 0) cudaSetDevice(index);
}

void HandleDeleter::operator()(cudaEvent_t event) const {
  const DeviceScope scope(device_index);
  cudaEventDestroy(event);
}

void HandleDeleter::operator()(cudaStream_t stream) const {
  const DeviceScope scope(device_index);
  cudaStreamDestroy(stream);
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check_status(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, {get_current_device()}};
}

UniqueStream make_stream() {
  cudaStream_t stream = nullptr;
  check_status(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return {stream, {get_current_device()}};
}

UniqueStream make_high_priority_stream() {
  if (cudaStreamCreateWithPriority == nullptr) return make_stream();
  constexpr int kHighestPriority = SHRT_MIN;  // CUDA clamps it to the GPU's range.
  cudaStream_t stream = nullptr;
  check_status(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, kHighestPriority),
               "creating a stream");
  return {stream, {get_current_device()}};
}

void order_streams(cudaStream_t earlier, cudaStream_t later, const Event& event) {
  check_status(cudaEventRecord(event.get(), earlier), "ordering two streams");
  check_status(cudaStreamWaitEvent(later, event.get()), "ordering two streams");
}

}  // namespace gradshard::detail::gpu
