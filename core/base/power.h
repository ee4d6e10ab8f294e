#pragma once

#include <cstdint>

#include "core/base/host_device.h"

namespace gradshard::detail {

/// Exponentiation by squaring. The last bit of pow() differs between maths libraries.
template <class T>
GRADSHARD_HOST_DEVICE T compute_integer_power(T base, std::int64_t exponent) {
  T power = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) power *= base;
  }
  return power;
}

}  // namespace gradshard::detail
