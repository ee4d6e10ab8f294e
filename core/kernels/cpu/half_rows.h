#pragma once

#include <cstdint>
#include <type_traits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "core/base/half.h"
#include "core/kernels/cpu/instruction_set.h"

// Row conversions to and from float32. Compilers do not emit the float16 instructions. Their width
// matches the surrounding loops, as a wide load stalls on narrower stores.

namespace gradshard::detail::cpu {

#ifdef __x86_64__
inline constexpr int kRoundToNearest = _MM_FROUND_TO_NEAREST_INT;

/// Returns the number of columns converted.
[[gnu::target("avx512f")]] inline std::int64_t widen_avx512(const Float16* row, std::int64_t dim,
                                                            float* float32_row) {
  for (std::int64_t i = 0; i + 16 <= dim; i += 16) {
    const __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(row + i));
    _mm512_storeu_ps(float32_row + i, _mm512_maskz_cvtph_ps(0xffff, halves));
  }
  return dim / 16 * 16;
}

[[gnu::target("avx512f")]] inline std::int64_t narrow_avx512(const float* float32_row,
                                                             std::int64_t dim, Float16* row) {
  for (std::int64_t i = 0; i + 16 <= dim; i += 16) {
    _mm256_storeu_si256(
        reinterpret_cast<__m256i*>(row + i),
        _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(float32_row + i), kRoundToNearest));
  }
  return dim / 16 * 16;
}

[[gnu::target("avx,f16c")]] inline void widen_f16c(const Float16* row, std::int64_t first,
                                                   std::int64_t dim, float* float32_row) {
  std::int64_t i = first;
  for (; i + 8 <= dim; i += 8)
    _mm256_storeu_ps(float32_row + i,
                     _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(row + i))));
  for (; i + 4 <= dim; i += 4)
    _mm_storeu_ps(float32_row + i, _mm_cvtph_ps(_mm_loadu_si64(row + i)));
  for (; i < dim; ++i) float32_row[i] = _cvtsh_ss(row[i].bits);
}

[[gnu::target("avx,f16c")]] inline void narrow_f16c(const float* float32_row, std::int64_t first,
                                                    std::int64_t dim, Float16* row) {
  std::int64_t i = first;
  for (; i + 8 <= dim; i += 8)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(row + i),
                     _mm256_cvtps_ph(_mm256_loadu_ps(float32_row + i), kRoundToNearest));
  for (; i + 4 <= dim; i += 4)
    _mm_storeu_si64(row + i, _mm_cvtps_ph(_mm_loadu_ps(float32_row + i), kRoundToNearest));
  for (; i < dim; ++i) row[i].bits = _cvtss_sh(float32_row[i], kRoundToNearest);
}
#endif

/// A compile-time `dim` is used only with AVX2 or AVX-512.
template <class Dim>
bool has_f16c(InstructionSet isa) {
  return !std::is_integral_v<Dim> || isa != InstructionSet::baseline;
}

template <class T, class Dim>
void widen_row([[maybe_unused]] InstructionSet isa, const T* __restrict row, Dim dim,
               float* __restrict float32_row) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Float16>) {
    if (isa == InstructionSet::avx512)
      return widen_f16c(row, widen_avx512(row, dim, float32_row), dim, float32_row);
    if (has_f16c<Dim>(isa)) return widen_f16c(row, 0, dim, float32_row);
  }
#endif
  for (std::int64_t column = 0; column < dim; ++column)
    float32_row[column] = convert_to_float32(row[column]);
}

/// The values must be finite and exactly representable in `T`.
template <class T, class Dim>
void narrow_row([[maybe_unused]] InstructionSet isa, const float* __restrict float32_row, Dim dim,
                T* __restrict row) {
#ifdef __x86_64__
  if constexpr (std::is_same_v<T, Float16>) {
    if (isa == InstructionSet::avx512)
      return narrow_f16c(float32_row, narrow_avx512(float32_row, dim, row), dim, row);
    if (has_f16c<Dim>(isa)) return narrow_f16c(float32_row, 0, dim, row);
  }
#endif
  for (std::int64_t column = 0; column < dim; ++column) {
    row[column].bits = std::is_same_v<T, BFloat16>
                           ? std::bit_cast<std::uint32_t>(float32_row[column]) >> 16
                           : round_to_nearest<T>(float32_row[column]).bits;
  }
}

}  // namespace gradshard::detail::cpu
