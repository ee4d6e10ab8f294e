#pragma once

#include <gradshard/dtype.h>

#include <bit>
#include <cmath>
#include <cstdint>

#include "core/base/hash.h"
#include "core/base/host_device.h"

// Conversions between float32 and the weight types. The arithmetic is exact and branch-free, so it
// vectorises, and its results are bitwise identical on every machine.

namespace gradshard::detail {

constexpr bool is_half_type(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16;
}
constexpr bool is_weight_type(DType dtype) {
  return dtype == DType::float32 || is_half_type(dtype);
}

/// Calls `body` with a zero of the C++ type that the weight type `dtype` names.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
GRADSHARD_HOST_DEVICE void dispatch_weight_type(DType dtype, const Body& body) {
  if (dtype == DType::float32) body(float{});
  if (dtype == DType::float16) body(Float16{});
  if (dtype == DType::bfloat16) body(BFloat16{});
}

inline constexpr std::uint32_t kInfinityBits = 0x7f800000;
inline constexpr std::int32_t kFloat16Bias = 112 << 23;  // Exponent bias difference.
inline constexpr std::int32_t kMinNormalFloat16Bits = 113 << 23;

GRADSHARD_HOST_DEVICE inline float convert_to_float32(float value) { return value; }

GRADSHARD_HOST_DEVICE inline float convert_to_float32(BFloat16 value) {
  return std::bit_cast<float>(std::uint32_t{value.bits} << 16);
}

GRADSHARD_HOST_DEVICE inline float convert_to_float32(Float16 value) {
  const std::int32_t magnitude = ((value.bits & 0x7fff) << 13) + kFloat16Bias;
  const float subnormal = std::bit_cast<float>(magnitude + (1 << 23)) - 0x1p-14F;
  std::int32_t bits =
      magnitude < kMinNormalFloat16Bits ? std::bit_cast<std::int32_t>(subnormal) : magnitude;
  bits += magnitude >= (31 << 23) + kFloat16Bias ? kFloat16Bias : 0;
  return std::bit_cast<float>(bits | std::uint32_t{value.bits} >> 15 << 31);
}

/// Ties round to even.
template <class T>
GRADSHARD_HOST_DEVICE T round_to_nearest(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffff;
  if constexpr (std::is_same_v<T, BFloat16>) {
    const std::uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return {static_cast<std::uint16_t>(magnitude > kInfinityBits ? 0x7fc0 : rounded >> 16)};
  } else if constexpr (std::is_same_v<T, Float16>) {
    // Adding 0.5 shifts a subnormal's bits to the low end of the mantissa.
    const auto subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ff;
    const std::uint32_t normal = (magnitude - kFloat16Bias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    std::uint32_t half = magnitude < kMinNormalFloat16Bits ? subnormal : normal;
    half = half > 0x7c00 ? 0x7c00 : half;
    return {static_cast<std::uint16_t>((magnitude > kInfinityBits ? 0x7e00 : half) |
                                       (bits >> 16 & 0x8000))};
  } else {
    return value;
  }
}

/// Random bits for the columns of one row in one step. Any two columns' top bits are independent.
class RoundingNoise {
 public:
  GRADSHARD_HOST_DEVICE RoundingNoise(std::uint64_t step_seed, std::int64_t id)
      : bits_(generate_random_bits(step_seed, id)) {}

  GRADSHARD_HOST_DEVICE std::uint32_t operator()(std::uint32_t column) const {
    return static_cast<std::uint32_t>(bits_) + column * static_cast<std::uint32_t>(bits_ >> 32);
  }

 private:
  std::uint64_t bits_;
};

/// Rounds a finite `value` up or down to the precision of `T`, without bias. It may overflow `T`.
template <class T>
GRADSHARD_HOST_DEVICE float round_stochastically(float value, std::uint32_t noise) {
  constexpr int kDiscardedBitCount = std::is_same_v<T, Float16> ? 13 : 16;
  const auto round_bits = [=](float exact) {
    const std::uint32_t bits =
        std::bit_cast<std::uint32_t>(exact) + (noise >> (32 - kDiscardedBitCount));
    return std::bit_cast<float>(bits >> kDiscardedBitCount << kDiscardedBitCount);
  };
  if constexpr (std::is_same_v<T, BFloat16>) return round_bits(value);
  // Subnormals have the same spacing as the smallest normal values.
  const float magnitude = std::fabs(value);
  const float bias = magnitude < 0x1p-14F ? 0x1p-14F : 0;
  return std::copysign(round_bits(magnitude + bias) - bias, value);
}

/// Infinite if a stochastically rounded `value` overflows `T`, which float16 does from 2^16.
template <class T>
constexpr float probe_overflow(float value) {
  return std::is_same_v<T, Float16> ? value * 0x1p112F : value;
}

/// The size of `dim` weights in four-byte words.
GRADSHARD_HOST_DEVICE constexpr std::int64_t get_weight_word_count(DType dtype, std::int64_t dim) {
  return dtype == DType::float32 ? dim : (dim + 1) / 2;
}

// For kernels that are not instantiated for each type.
GRADSHARD_HOST_DEVICE inline float read_weight(const void* row, DType dtype, std::int64_t column) {
  if (dtype == DType::float16) return convert_to_float32(static_cast<const Float16*>(row)[column]);
  if (dtype == DType::bfloat16)
    return convert_to_float32(static_cast<const BFloat16*>(row)[column]);
  return static_cast<const float*>(row)[column];
}

GRADSHARD_HOST_DEVICE inline void write_weight(void* row, DType dtype, std::int64_t column,
                                               float weight) {
  dispatch_weight_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    static_cast<T*>(row)[column] = round_to_nearest<T>(weight);
  });
}

}  // namespace gradshard::detail
