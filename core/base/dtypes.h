#pragma once

#include <gradshard/dtype.h>

#include <cstdint>

#include "core/base/host_device.h"

namespace gradshard::detail {

constexpr bool is_index_type(DType dtype) { return dtype == DType::int32 || dtype == DType::int64; }
constexpr bool is_float_type(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float64;
}

/// Calls `body` with a zero of the C++ type that `dtype` names, which is not `byte`. Integers are
/// unsigned, so that sums wrap around instead of being undefined.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
GRADSHARD_HOST_DEVICE void dispatch_value_type(DType dtype, const Body& body) {
  if (dtype == DType::float32) body(float{});
  if (dtype == DType::float64) body(double{});
  if (dtype == DType::int32) body(std::uint32_t{});
  if (dtype == DType::int64) body(std::uint64_t{});
}

}  // namespace gradshard::detail
