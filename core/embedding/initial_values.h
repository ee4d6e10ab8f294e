#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

#include "core/base/host_device.h"

// Converts random bits to initial weights. The logarithm and sine are computed as series, because
// the last bit of a maths library's results depends on the machine.

namespace gradshard::detail {

/// In (0, 1), from the low 23 bits.
GRADSHARD_HOST_DEVICE inline float sample_unit_uniform(std::uint64_t bits) {
  return (static_cast<float>(static_cast<int>(bits & 0x7fffff)) + 0.5F) * 0x1p-23F;
}

/// For a positive, normal `x`.
GRADSHARD_HOST_DEVICE inline float compute_log(float x) {
  // x = m * 2^exponent with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  constexpr int kSqrtHalfBits = 0x3f3504f3;
  const int bits = std::bit_cast<int>(x);
  const int exponent = (bits - kSqrtHalfBits) >> 23;
  const auto m = std::bit_cast<float>(bits - exponent * (1 << 23));
  const float z = (m - 1) / (m + 1);
  const float q = z * z;
  const float atanh = z * (1 + q * (1.F / 3 + q * (1.F / 5 + q * (1.F / 7 + q * (1.F / 9)))));
  return static_cast<float>(exponent) * std::numbers::ln2_v<float> + 2 * atanh;
}

/// For `x` in [-pi/2, pi/2].
GRADSHARD_HOST_DEVICE inline float compute_sin(float x) {
  const float q = x * x;
  const float tail = 1.F / 5040 - q * (1.F / 362880 - q * (1.F / 39916800));
  return x * (1 - q * (1.F / 6 - q * (1.F / 120 - q * tail)));
}

/// The Box-Muller transform.
GRADSHARD_HOST_DEVICE inline float sample_standard_normal(std::uint64_t bits) {
  const float radius = std::sqrt(-2 * compute_log(sample_unit_uniform(bits)));
  return radius * compute_sin((sample_unit_uniform(bits >> 32) - 0.5F) * std::numbers::pi_v<float>);
}

}  // namespace gradshard::detail
