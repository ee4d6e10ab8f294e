#pragma once

#include <cuda_runtime_api.h>

#include <memory>

namespace gradshard::detail::gpu {

/// Throws DeviceError unless `status` is success.
void check_status(cudaError_t status, const char* operation);

/// Makes a GPU current for its lifetime. Without one, nearly every CUDA call creates a context on
/// the thread's current GPU, which is GPU 0 by default.
class DeviceScope {
 public:
  explicit DeviceScope(int index) noexcept {
    if (cudaGetDevice(&previous_index_) != cudaSuccess || previous_index_ == index) {
      previous_index_ = -1;
    } else {
      cudaSetDevice(index);
    }
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (previous_index_ >= 0) restore_device(previous_index_);
  }

 private:
  /// Does nothing if GPU `index` has no context, so the GPU in use stays current.
  static void restore_device(int index) noexcept;

  int previous_index_ = -1;
};

/// Lets this thread allocate and synchronise during a graph capture.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

/// Destroys a handle with its GPU current.
struct HandleDeleter {
  void operator()(cudaEvent_t event) const;
  void operator()(cudaStream_t stream) const;

  int device_index = 0;
};

using Event = std::unique_ptr<CUevent_st, HandleDeleter>;
using UniqueStream = std::unique_ptr<CUstream_st, HandleDeleter>;

// These create their handle on the current GPU.
Event make_event();
UniqueStream make_stream();
/// Its blocks are scheduled before the pending blocks of other streams.
UniqueStream make_high_priority_stream();

/// Makes future work on `later` wait for the work currently queued on `earlier`.
void order_streams(cudaStream_t earlier, cudaStream_t later, const Event& event);

}  // namespace gradshard::detail::gpu
