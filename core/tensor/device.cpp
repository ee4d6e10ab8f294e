#include <gradshard/device.h>

#include "core/base/throw_error.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard {

Device Device::cuda(int index) {
  if (index < 0) detail::throw_error("a GPU index must be at least 0, not {}", index);
  return Device(index);
}

Device Device::resolved() const {
  if (is_cpu()) return *this;
  const int coefficients = detail::gpu::get_current_device();
  if (index_ == kCurrentGpu) return Device(coefficients);
  if (index_ != coefficients && index_ >= cuda_device_count()) {
    detail::throw_error<DeviceError>("cuda:{} does not exist: the GPU count is {}", index_,
                                     cuda_device_count());
  }
  return *this;
}

std::string to_string(Device device) {
  if (device.is_cpu()) return "cpu";
  return device.index() < 0 ? "cuda" : fmt::format("cuda:{}", device.index());
}

int cuda_device_count() { return detail::gpu::get_device_count(); }

void set_cuda_device(int index) { detail::gpu::set_device(Device::cuda(index).resolved().index()); }

}  // namespace gradshard
