#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

namespace gradshard {

enum class DType : std::uint8_t { byte, int32, int64, float32, float64, float16, bfloat16 };

// The bit patterns of half-precision numbers. `Tensor::to` converts them.
struct Float16 {
  std::uint16_t bits = 0;
};
struct BFloat16 {
  std::uint16_t bits = 0;
};

constexpr std::int64_t size_of(DType dtype) {
  if (dtype == DType::byte) return 1;
  if (dtype == DType::float16 || dtype == DType::bfloat16) return 2;
  return dtype == DType::int32 || dtype == DType::float32 ? 4 : 8;
}

std::string to_string(DType dtype);

/// A C++ type, const or not, that has a DType.
template <class T, class Plain = std::remove_const_t<T>>
concept Element =
    std::same_as<Plain, std::byte> || std::same_as<Plain, float> || std::same_as<Plain, double> ||
    std::same_as<Plain, Float16> || std::same_as<Plain, BFloat16> ||
    (std::signed_integral<Plain> && (sizeof(Plain) == 4 || sizeof(Plain) == 8));

template <Element T>
constexpr DType dtype_of() {
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::float32 : DType::float64;
  if (std::is_integral_v<T>) return sizeof(T) == 4 ? DType::int32 : DType::int64;
  if (std::is_same_v<const T, const Float16>) return DType::float16;
  if (std::is_same_v<const T, const BFloat16>) return DType::bfloat16;
  return DType::byte;
}

}  // namespace gradshard
