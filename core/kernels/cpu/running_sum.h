#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Running sums of rows. All implementations give bitwise identical results.

namespace gradshard::detail::cpu {

template <class T>
class SumInMemory {
 public:
  SumInMemory(std::int64_t dim, T* scratch, T initial) : dim_(dim), sum_(scratch) {
    std::fill_n(sum_, dim, initial);
  }

  void add_row(const T* row, T weight = 1) {
#pragma omp simd
    for (std::int64_t column = 0; column < dim_; ++column) sum_[column] += weight * row[column];
  }
  void store_sum(T* out) const { std::memmove(out, sum_, dim_ * sizeof(T)); }

 private:
  std::int64_t dim_;
  T* sum_;
};

/// Sums the first and the last `kHalfDim` columns, which may overlap and must cover `dim`.
template <std::size_t kHalfDim>
class SumInRegisters {
 public:
  SumInRegisters(std::int64_t dim, float initial) : tail_offset_(dim - kHalfDim) {
    std::array<float, kLaneCount> initial_values;
    initial_values.fill(initial);
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kVectorCount; ++i)
      std::memcpy(&sum_[i].values, initial_values.data(), sizeof initial_values);
  }

  void add_row(const float* row, float weight = 1) {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kVectorCount; ++i) {
      Vector values;
      std::memcpy(&values, row + get_column(i), sizeof values);
      sum_[i].values += weight * values;
    }
  }
  void store_sum(float* out) const {
#pragma GCC unroll 16
    for (std::size_t i = 0; i < kVectorCount; ++i) {
      const Vector values = sum_[i].values;
      std::memcpy(out + get_column(i), &values, sizeof values);
    }
  }

 private:
  static constexpr std::size_t kLaneCount = std::min<std::size_t>(kHalfDim, 8);
  static constexpr std::size_t kVectorCount = 2 * kHalfDim / kLaneCount;
  // GCC would split an array of floats into scalars.
  using Vector [[gnu::vector_size(kLaneCount * sizeof(float))]] = float;
  struct Register {
    Vector values;
  };
  static_assert(sizeof(Register) == kLaneCount * sizeof(float));

  std::size_t get_column(std::size_t vector) const {
    return vector * kLaneCount % kHalfDim + (vector < kVectorCount / 2 ? 0 : tail_offset_);
  }

  std::size_t tail_offset_;
  std::array<Register, kVectorCount> sum_{};
};

/// Doubles `kHalfDim` until `dim` fits. Returns false without calling `body` if `dim` exceeds 128.
template <std::int64_t kHalfDim, class Body>
bool try_sum_in_registers(std::int64_t dim, float initial, const Body& body) {
  if constexpr (kHalfDim > 64) {
    return false;
  } else {
    if (dim > 2 * kHalfDim) return try_sum_in_registers<2 * kHalfDim>(dim, initial, body);
    body(SumInRegisters<kHalfDim>(dim, initial));
    return true;
  }
}

/// Runs `body(sum)` with the fastest implementation for `dim`, which may be a constant.
template <class T, class Dim, class Body>
void dispatch_running_sum(Dim dim, T* scratch, T initial, const Body& body) {
  if constexpr (!std::is_integral_v<Dim>) {
    body(SumInRegisters<Dim::value / 2>(dim, initial));
  } else {
    if constexpr (std::is_same_v<T, float>) {
      if (dim == 0 || try_sum_in_registers<1>(dim, initial, body)) return;
    }
    body(SumInMemory<T>(dim, scratch, initial));
  }
}

}  // namespace gradshard::detail::cpu
