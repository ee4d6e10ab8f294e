// Loads, stores and conversions of one thread's four columns of a row.
#pragma once

#include <cuda_fp16.h>

#include <array>
#include <bit>
#include <cstdint>
#include <type_traits>

#include "core/base/half.h"
#include "core/base/host_device.h"

namespace gradshard::detail::gpu {

/// Four adjacent columns of a row. Those past the row's end are zero.
template <class T>
struct alignas(sizeof(T) == 2 ? 8 : 16) Quad {
  std::array<T, 4> elements{};
};

/// Whether every row of a matrix consists of complete, aligned quads. `stride` counts elements.
inline bool has_aligned_quads(const void* matrix, DType dtype, std::int64_t stride,
                              std::int64_t dim) {
  return (stride | dim) % 4 == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix) % (is_half_type(dtype) ? 8 : 16) == 0;
}

/// Copying a Quad may compile to four scalar accesses; these types always compile to one.
template <class T>
using QuadBits = std::conditional_t<sizeof(T) == 2, uint2, uint4>;

template <class T>
__device__ Quad<T> load_aligned_quad(const void* address) {
  __builtin_assume(__isGlobal(address));
  const QuadBits<T> bits = *static_cast<const QuadBits<T>*>(address);
  return std::bit_cast<Quad<T>>(bits);
}

template <bool kIsAligned, class T>
__device__ Quad<T> load_quad(const T* row, int column, int dim) {
  Quad<T> quad;
  if constexpr (kIsAligned) {
    if (column < dim) quad = load_aligned_quad<T>(row + column);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < dim) quad.elements[i] = row[column + i];
    }
  }
  return quad;
}

/// With `is_streaming`, the cache evicts the data first.
template <bool kIsAligned, class T>
__device__ void store_quad(T* row, int column, int dim, const Quad<T>& quad,
                           bool is_streaming = false) {
  if constexpr (kIsAligned) {
    if (column >= dim) return;
    auto* address = reinterpret_cast<QuadBits<T>*>(row + column);
    const auto bits = std::bit_cast<QuadBits<T>>(quad);
    is_streaming ? __stcs(address, bits) : __stwb(address, bits);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column + i < dim) row[column + i] = quad.elements[i];
    }
  }
}

/// The hardware's float16 conversions match those of half.h, except in the payload of a NaN.
template <class T>
__device__ Quad<float> widen_quad(const Quad<T>& quad) {
  Quad<float> float32_quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, Float16>) {
      float32_quad.elements[i] = __half2float(__ushort_as_half(quad.elements[i].bits));
    } else {
      float32_quad.elements[i] = convert_to_float32(quad.elements[i]);
    }
  }
  return float32_quad;
}

template <class T>
__device__ Quad<T> narrow_quad(const Quad<float>& float32_quad) {
  Quad<T> quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (std::is_same_v<T, Float16>) {
      quad.elements[i].bits = __half_as_ushort(__float2half_rn(float32_quad.elements[i]));
    } else {
      quad.elements[i] = round_to_nearest<T>(float32_quad.elements[i]);
    }
  }
  return quad;
}

/// Rounds to the nearest `dtype`, and stores in the row at element `row_offset` of `matrix`.
template <bool kIsAligned>
__device__ void store_quad_as(DType dtype, void* matrix, std::int64_t row_offset, int column,
                              int dim, const Quad<float>& quad, bool is_streaming = false) {
  dispatch_weight_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    store_quad<kIsAligned>(static_cast<T*>(matrix) + row_offset, column, dim, narrow_quad<T>(quad),
                           is_streaming);
  });
}

/// A quad of a type that is known only at run time. Loading it and widening it are separate, so
/// that a thread can issue more loads before it waits for this one.
template <bool kIsAligned>
class RawQuad {
 public:
  RawQuad() = default;
  __device__ RawQuad(const void* row, DType dtype, int column, int dim) {
    if (!is_half_type(dtype)) {
      words_ = load_quad<kIsAligned>(static_cast<const std::uint32_t*>(row), column, dim);
    } else if constexpr (kIsAligned) {
      const auto* halves = static_cast<const std::uint16_t*>(row);
      const auto pairs = std::bit_cast<uint2>(load_quad<true>(halves, column, dim));
      words_.elements = {pairs.x, pairs.y};
    } else {
      const auto halves = load_quad<false>(static_cast<const std::uint16_t*>(row), column, dim);
      words_.elements = {halves.elements[0], halves.elements[1], halves.elements[2],
                         halves.elements[3]};
    }
  }

  __device__ Quad<float> widen_to_float32(DType dtype) const {
    if (!is_half_type(dtype)) return std::bit_cast<Quad<float>>(words_);
    return dtype == DType::float16 ? widen_halves<Float16>() : widen_halves<BFloat16>();
  }

 private:
  template <class T>
  __device__ Quad<float> widen_halves() const {
    Quad<T> halves;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      halves.elements[i].bits =
          kIsAligned ? words_.elements[i / 2] >> (i % 2 * 16) : words_.elements[i];
    return widen_quad(halves);
  }

  Quad<std::uint32_t> words_;
};

template <class T>
__device__ void add_quad(Quad<T>& sum, const Quad<T>& term) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.elements[i] += term.elements[i];
}

__device__ inline Quad<float> multiply_quad(Quad<float> quad, float factor) {
#pragma unroll
  for (float& element : quad.elements) element *= factor;
  return quad;
}

__device__ inline Quad<float> divide_quad(Quad<float> quad, float divisor) {
#pragma unroll
  for (float& element : quad.elements) element /= divisor;
  return quad;
}

}  // namespace gradshard::detail::gpu
