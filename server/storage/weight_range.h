#pragma once

#include <gradshard/table_options.h>

#include <cmath>
#include <cstdint>

#include "core/base/half.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {

/// Whether a finite weight of `source_dtype` can be rounded to infinity in `target_dtype`.
constexpr bool can_overflow(DType source_dtype, DType target_dtype) {
  return is_half_type(target_dtype) && source_dtype != target_dtype &&
         source_dtype != DType::float16;
}

/// Throws InvalidArgument if `table` would store a finite weight of `row` as infinity. The row is
/// on the host, and has weights of `dtype`. `row_name` and `row_number` are such as "id" and 7.
inline void check_weight_range(const TableOptions& table, const void* row, DType dtype,
                               const char* row_name, std::int64_t row_number) {
  if (!can_overflow(dtype, table.dtype)) return;
  // The smallest magnitudes that are rounded to infinity.
  const float limit = table.dtype == DType::float16 ? 65520.F : 0x1.ffp127F;
  for (std::int64_t column = 0; column < table.dim; ++column) {
    const float weight = read_weight(row, dtype, column);
    if (std::abs(weight) < limit || !std::isfinite(weight)) continue;
    throw_error(
        "table '{}': weight {} at {} {}, column {} is outside the range of {}: its magnitude must "
        "be below {}",
        table.name, weight, row_name, row_number, column, to_string(table.dtype), limit);
  }
}

}  // namespace gradshard::detail
