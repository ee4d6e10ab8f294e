// The CUDA back end of a build without CUDA.

#include "core/base/throw_error.h"
#include "core/kernels/backend.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail::gpu {
namespace {

[[noreturn]] void throw_cuda_unavailable() {
  throw_error<DeviceError>("cannot use a GPU: gradshard was built without CUDA");
}

}  // namespace

int get_device_count() { return 0; }
int get_current_device() { throw_cuda_unavailable(); }
void set_device(int /*index*/) { throw_cuda_unavailable(); }
std::array<char, 16> get_uuid(Device /*device*/) { throw_cuda_unavailable(); }

// NOLINTNEXTLINE(modernize-use-string-view): the real back end builds its text
std::string describe_devices() { return "not built in"; }

void ProfileRange::push_range(const char* /*name*/) {}
void ProfileRange::pop_range() {}

std::shared_ptr<void> allocate(std::int64_t /*bytes*/, Device /*device*/) {
  throw_cuda_unavailable();
}
std::shared_ptr<void> allocate_zeroed(std::int64_t /*bytes*/, Device /*device*/) {
  throw_cuda_unavailable();
}
void free_in_stream_order(const std::shared_ptr<void>& /*memory*/, Stream /*stream*/) {
  throw_cuda_unavailable();
}
std::shared_ptr<void> allocate_pinned(std::int64_t /*bytes*/, Device /*device*/) {
  throw_cuda_unavailable();
}

void copy_bytes(const void* /*from*/, void* /*to*/, std::int64_t /*bytes*/, Device /*device*/,
                Stream /*stream*/) {
  throw_cuda_unavailable();
}

bool is_stream_capturing(Device /*device*/, Stream /*stream*/) { throw_cuda_unavailable(); }
std::shared_ptr<void> record_event(Device /*device*/, Stream /*stream*/) {
  throw_cuda_unavailable();
}
bool is_event_complete(Device /*device*/, const std::shared_ptr<void>& /*event*/) {
  throw_cuda_unavailable();
}

std::unique_ptr<Backend> make_backend(Device /*device*/) { throw_cuda_unavailable(); }

}  // namespace gradshard::detail::gpu
