#include "core/kernels/cuda/runtime.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <bit>
#include <optional>

#include "core/base/throw_error.h"
#include "core/kernels/cuda/api.h"

namespace gradshard::detail::gpu {

namespace {

struct DeviceMemoryDeleter {
  Device device;
  std::optional<Stream> stream = {};

  void operator()(void* block) const {
    const DeviceScope scope(device.index());
    if (stream) {
      cudaFreeAsync(block, *stream);
    } else {
      cudaFree(block);
    }
  }
};

/// Allocates even while a graph is being captured, whose kernels may then use the memory.
cudaError_t allocate_outside_capture(void** memory, std::size_t bytes) {
  const RelaxedCaptureScope relaxed;
  return cudaMalloc(memory, bytes);
}

}  // namespace

int get_device_count() {
  int count = 0;
  if (cudaGetDeviceCount(&count) == cudaSuccess) return count;
  cudaGetLastError();
  return 0;
}

int get_current_device() {
  int index = 0;
  check_status(cudaGetDevice(&index), "querying the current GPU");
  return index;
}

void set_device(int index) { check_status(cudaSetDevice(index), "setting the current GPU"); }

std::array<char, 16> get_uuid(Device device) {
  cudaDeviceProp properties{};
  check_status(cudaGetDeviceProperties(&properties, device.index()), "querying a GPU's UUID");
  return std::bit_cast<std::array<char, 16>>(properties.uuid);
}

std::string describe_devices() {
  const auto format_version = [](cudaError_t (*get_version)(int*)) {
    int version = 0;
    get_version(&version);
    return version == 0 ? "none" : fmt::format("{}.{}", version / 1000, version % 1000 / 10);
  };
  std::string description =
      fmt::format("built with {}.{}, driver {}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10,
                  format_version(cudaDriverGetVersion));
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    cudaGetLastError();
    return fmt::format("{}\nno GPU: {}", description, cudaGetErrorString(status));
  }
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp gpu{};
    check_status(cudaGetDeviceProperties(&gpu, index), "querying a GPU's properties");
    description += fmt::format("\ncuda:{} is {}, sm_{}{}, {} GiB", index, gpu.name, gpu.major,
                               gpu.minor, gpu.totalGlobalMem >> 30);
  }
  return description;
}

void ProfileRange::push_range(const char* name) { nvtxRangePushA(name); }
void ProfileRange::pop_range() { nvtxRangePop(); }

std::shared_ptr<void> allocate(std::int64_t bytes, Device device) {
  const DeviceScope scope(device.index());
  void* memory = nullptr;
  const cudaError_t status = allocate_outside_capture(&memory, std::max<std::int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    cudaDeviceSynchronize();  // Completes stream-ordered frees, so that a retry can succeed.
    cudaGetLastError();
    std::size_t free_bytes = 0;
    std::size_t total_bytes = 0;
    check_status(cudaMemGetInfo(&free_bytes, &total_bytes), "querying free memory");
    throw_error<OutOfMemory>("{} is out of memory: {} bytes are needed and {} of {} are free",
                             to_string(device), bytes, free_bytes, total_bytes);
  }
  check_status(status, "allocating memory");
  return {memory, DeviceMemoryDeleter{device}};
}

void free_in_stream_order(const std::shared_ptr<void>& memory, Stream stream) {
  std::get_deleter<DeviceMemoryDeleter>(memory)->stream = stream;
}

std::shared_ptr<void> allocate_zeroed(std::int64_t bytes, Device device) {
  const DeviceScope scope(device.index());
  auto memory = allocate(bytes, device);
  check_status(cudaMemsetAsync(memory.get(), 0, bytes, cudaStreamPerThread), "zeroing memory");
  check_status(cudaStreamSynchronize(cudaStreamPerThread), "zeroing memory");
  return memory;
}

std::shared_ptr<void> allocate_pinned(std::int64_t bytes, Device device) {
  const DeviceScope scope(device.index());
  void* memory = nullptr;
  const cudaError_t status = cudaMallocHost(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();
    throw_error<OutOfMemory>("cannot allocate {} bytes of pinned host memory", bytes);
  }
  check_status(status, "allocating pinned memory");
  return {memory, [device](void* block) {
            const DeviceScope free_scope(device.index());
            cudaFreeHost(block);
          }};
}

void copy_bytes(const void* source, void* target, std::int64_t bytes, Device device,
                Stream stream) {
  const DeviceScope scope(device.index());
  check_status(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying");
  check_status(cudaStreamSynchronize(stream), "copying");
}

bool is_stream_capturing(Device device, Stream stream) {
  const DeviceScope scope(device.index());
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check_status(cudaStreamGetCaptureInfo(stream, &status), "querying a stream");
  return status != cudaStreamCaptureStatusNone;
}

std::shared_ptr<void> record_event(Device device, Stream stream) {
  const DeviceScope scope(device.index());
  Event event = make_event();
  check_status(cudaEventRecord(event.get(), stream), "recording an event");
  return event;
}

bool is_event_complete(Device device, const std::shared_ptr<void>& event) {
  const DeviceScope scope(device.index());
  const RelaxedCaptureScope relaxed;  // Another stream may be capturing.
  const cudaError_t status = cudaEventQuery(static_cast<cudaEvent_t>(event.get()));
  if (status == cudaErrorNotReady) return false;
  check_status(status, "querying an event");
  return true;
}

}  // namespace gradshard::detail::gpu
