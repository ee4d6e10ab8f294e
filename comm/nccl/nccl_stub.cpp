#include "comm/nccl/nccl_transport.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {

int get_nccl_version() { return 0; }

std::unique_ptr<GroupedTransport> make_nccl_transport(JobTransport& /*job*/, Device /*gpu*/,
                                                      Timeout /*connect_timeout*/,
                                                      Timeout /*timeout*/) {
  throw_error<DeviceError>("this gradshard was built without NCCL");
}

}  // namespace gradshard::detail
