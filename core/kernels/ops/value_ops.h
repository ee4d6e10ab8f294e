#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/base/dtypes.h"
#include "core/base/half.h"
#include "core/base/power.h"
#include "core/kernels/indices.h"

namespace gradshard::detail {

/// `element_bytes` is 1, 2, 4 or 8.
GRADSHARD_HOST_DEVICE inline void copy_element(int element_bytes, const void* source,
                                               std::int64_t source_offset, void* target,
                                               std::int64_t target_offset) {
  using HalfWord [[gnu::may_alias]] = std::uint16_t;
  using Word [[gnu::may_alias]] = std::uint32_t;
  using DoubleWord [[gnu::may_alias]] = std::uint64_t;
  if (element_bytes == 4) {
    static_cast<Word*>(target)[target_offset] = static_cast<const Word*>(source)[source_offset];
  } else if (element_bytes == 8) {
    static_cast<DoubleWord*>(target)[target_offset] =
        static_cast<const DoubleWord*>(source)[source_offset];
  } else if (element_bytes == 2) {
    static_cast<HalfWord*>(target)[target_offset] =
        static_cast<const HalfWord*>(source)[source_offset];
  } else {
    static_cast<char*>(target)[target_offset] = static_cast<const char*>(source)[source_offset];
  }
}

/// Copies between two layouts of one shape. Columns are its last axis, rows all the others.
struct CopyStrided {
  const void* source;
  void* target;
  int element_bytes;
  int rank;
  Axes sizes;
  Axes source_strides;
  Axes target_strides;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t row, std::int64_t column) const {
    std::int64_t source_offset = column * source_strides[rank - 1];
    std::int64_t target_offset = column * target_strides[rank - 1];
    for (int axis = rank - 2; axis > 0; row /= sizes[axis], --axis) {
      source_offset += row % sizes[axis] * source_strides[axis];
      target_offset += row % sizes[axis] * target_strides[axis];
    }
    copy_element(element_bytes, source, source_offset + row * source_strides[0], target,
                 target_offset + row * target_strides[0]);
  }
};

/// Converts between contiguous arrays of two weight types.
struct ConvertElements {
  const void* source;
  DType source_dtype;
  void* target;
  DType target_dtype;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    dispatch_weight_type(source_dtype, [&](auto source_zero) {
      dispatch_weight_type(target_dtype, [&](auto target_zero) {
        convert_as<decltype(source_zero), decltype(target_zero)>(loop);
      });
    });
  }

  template <class Source, class Target, class Loop>
  GRADSHARD_HOST_DEVICE void convert_as(const Loop& loop) const {
    loop([input = static_cast<const Source*>(source), output = static_cast<Target*>(target)](
             std::int64_t i, std::int64_t /*column*/) {
      output[i] = round_to_nearest<Target>(convert_to_float32(input[i]));
    });
  }
};

/// Copies between a vector and the elements (`rows[i]`, `columns[i]`) of a matrix.
struct CopyMatrixElements {
  IndexArray rows;
  IndexArray columns;
  std::int64_t matrix_column_count;
  const void* source;
  void* target;
  int element_bytes;
  bool is_into_matrix;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t entry, std::int64_t /*column*/) const {
    const std::int64_t offset = rows[entry] * matrix_column_count + columns[entry];
    copy_element(element_bytes, source, is_into_matrix ? entry : offset, target,
                 is_into_matrix ? offset : entry);
  }
};

/// The rows of a matrix: all in order, or those in `selected_rows`.
struct RowArray {
  const void* data = nullptr;
  std::int64_t stride = 0;
  IndexArray selected_rows = {};

  template <class T>
  GRADSHARD_HOST_DEVICE T* get_row(std::int64_t i) const {
    return static_cast<T*>(const_cast<void*>(data)) +
           (selected_rows.data != nullptr ? selected_rows[i] : i) * stride;
  }
};

enum class Formula : std::uint8_t {
  copy,          ///< x
  scale,         ///< a * x
  weighted_sum,  ///< a * x + b * y
  product,       ///< x * y
  power,         ///< x ^ a
  divide,        ///< x / a, for floats
  clamp          ///< x within [-a, a], for floats
};

/// The rows of `out` are distinct.
struct ComputeElementwise {
  Formula formula;
  DType dtype;
  RowArray out;
  RowArray x;
  RowArray y;
  double a;
  double b;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    dispatch_value_type(dtype, [&](auto zero) { specialize_for<decltype(zero)>(loop); });
  }

  template <class T, class Loop>
  GRADSHARD_HOST_DEVICE void specialize_for(const Loop& loop) const {
    using Signed = std::conditional_t<std::is_floating_point_v<T>, T, std::int64_t>;
    const auto p = static_cast<T>(static_cast<Signed>(a));
    const auto q = static_cast<T>(static_cast<Signed>(b));
    const auto apply_formula = [&](auto function) {
      loop([=, op = *this](std::int64_t i) {
        return [function, results = op.out.template get_row<T>(i), xs = op.x.template get_row<T>(i),
                ys = op.y.template get_row<T>(i)](std::int64_t column) {
          results[column] = function(xs[column], ys[column]);
        };
      });
    };
    if (formula == Formula::copy) apply_formula([](T u, T) { return u; });
    if (formula == Formula::scale) apply_formula([=](T u, T) { return p * u; });
    if (formula == Formula::weighted_sum) apply_formula([=](T u, T v) { return p * u + q * v; });
    if (formula == Formula::product) apply_formula([](T u, T v) { return u * v; });
    if constexpr (std::is_integral_v<T>) {
      const auto exponent = static_cast<std::int64_t>(a);
      if (formula == Formula::power)
        apply_formula([=](T u, T) { return compute_integer_power(u, exponent); });
    } else {
      if (formula == Formula::power) apply_formula([=](T u, T) { return std::pow(u, p); });
      if (formula == Formula::divide) apply_formula([=](T u, T) { return u / p; });
      if (formula == Formula::clamp)
        apply_formula([=](T u, T) { return std::fabs(u) > p ? std::copysign(p, u) : u; });
    }
  }
};

/// `|x| ^ exponent` in float64.
struct ComputeAbsPowers {
  const void* values;
  bool is_float64;
  double exponent;
  double* out;

  GRADSHARD_HOST_DEVICE void operator()(std::int64_t i, std::int64_t /*column*/) const {
    const double x =
        is_float64 ? static_cast<const double*>(values)[i] : static_cast<const float*>(values)[i];
    const double magnitude = std::fabs(x);
    out[i] = exponent == 2 ? magnitude * magnitude : std::pow(magnitude, exponent);
  }
};

/// Sets `flags[row * flag_stride]` to 1 if the rows of `x` and `y` differ. A null `y` is zeros.
struct FlagDifferences {
  DType dtype;
  RowArray x;
  RowArray y;
  std::int64_t* flags;
  std::int64_t flag_stride;

  template <class Loop>
  GRADSHARD_HOST_DEVICE void specialize(const Loop& loop) const {
    dispatch_value_type(dtype, [&](auto zero) {
      using T = decltype(zero);
      loop([op = *this](std::int64_t i, std::int64_t column) {
        const T other = op.y.data != nullptr ? op.y.template get_row<T>(i)[column] : 0;
        if (op.x.template get_row<T>(i)[column] == other) return;
        if (const auto flag = make_atomic_ref(op.flags[i * op.flag_stride]); flag.load() == 0)
          flag.store(1);
      });
    });
  }
};

}  // namespace gradshard::detail
