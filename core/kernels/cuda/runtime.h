#pragma once

#include <gradshard/device.h>

#include <array>
#include <cstdint>
#include <memory>

// The library's interface to CUDA. The build links either the real back end or cuda_stub.cpp.
// Without a GPU, functions that need one throw DeviceError.

namespace gradshard::detail {

class Backend;

namespace gpu {

int get_device_count();
int get_current_device();
void set_device(int index);
std::array<char, 16> get_uuid(Device device);

/// The CUDA versions and a line for each GPU, or the reason that none is available.
std::string describe_devices();

/// A named NVTX range for the lifetime of this object.
class ProfileRange {
 public:
  explicit ProfileRange(const char* name) { push_range(name); }
  ProfileRange(const ProfileRange&) = delete;
  ProfileRange& operator=(const ProfileRange&) = delete;
  ~ProfileRange() { pop_range(); }

 private:
  static void push_range(const char* name);
  static void pop_range();
};

std::shared_ptr<void> allocate(std::int64_t bytes, Device device);
std::shared_ptr<void> allocate_zeroed(std::int64_t bytes, Device device);
/// Makes the last owner of memory from `allocate` free it on `stream`, without synchronising.
void free_in_stream_order(const std::shared_ptr<void>& memory, Stream stream);
/// Page-locked host memory for transfers with `device`.
std::shared_ptr<void> allocate_pinned(std::int64_t bytes, Device device);

/// A synchronous copy. `source` and `target` may be host memory.
void copy_bytes(const void* source, void* target, std::int64_t bytes, Device device, Stream stream);

bool is_stream_capturing(Device device, Stream stream);
/// Returns an event that follows the work queued on `stream`.
std::shared_ptr<void> record_event(Device device, Stream stream);
/// Does not wait.
bool is_event_complete(Device device, const std::shared_ptr<void>& event);

std::unique_ptr<Backend> make_backend(Device device);

}  // namespace gpu
}  // namespace gradshard::detail
