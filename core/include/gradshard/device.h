#pragma once

#include <string>

struct CUstream_st;

namespace gradshard {

/// A `cudaStream_t`, named without CUDA's headers. Null is the default stream.
using Stream = CUstream_st*;

/// The CPU or a GPU: where memory is allocated and kernels run.
class Device {
 public:
  constexpr Device() = default;

  static constexpr Device cpu() { return {}; }
  /// The GPU that is current where and when this device is first used.
  static constexpr Device cuda() { return Device(kCurrentGpu); }
  static Device cuda(int index);

  constexpr bool is_cpu() const { return index_ == kHost; }
  constexpr bool is_cuda() const { return !is_cpu(); }
  /// The GPU's index; negative for the CPU and for a GPU that is not resolved yet.
  constexpr int index() const { return index_; }
  /// Resolves `cuda()` to a GPU index. Throws DeviceError if there is no such GPU.
  Device resolved() const;

  constexpr bool operator==(const Device&) const = default;

 private:
  static constexpr int kHost = -2;
  static constexpr int kCurrentGpu = -1;

  explicit constexpr Device(int index) : index_(index) {}

  int index_ = kHost;
};

std::string to_string(Device device);

/// Zero without a driver, and in a build without CUDA.
int cuda_device_count();

/// Makes a GPU the calling thread's current one.
void set_cuda_device(int index);

}  // namespace gradshard
