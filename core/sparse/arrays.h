#pragma once

#include <gradshard/tensor.h>

#include <cstdint>

#include "core/tensor/context.h"

// Dense primitives of the sparse operations. They require a `StreamScope`, and contiguous tensors
// on one device. A tensor's rows are along its first axis.

namespace gradshard::detail {

/// These throw InvalidArgument, with `operation` in the message.
void check_numeric_dtype(const char* operation, const Tensor& values);
void check_float_dtype(const char* operation, const Tensor& values);
/// Throws unless values of this type can be multiplied by `factor`.
void check_scalar_factor(DType dtype, double factor);
/// Throws unless both tensors have the same dtype and device.
void check_dtype_and_device(const char* operation, const Tensor& first, const Tensor& second);

std::int64_t get_row_size(const Tensor& tensor);
/// Returns all rows of `tensor`, or those at `row_indices`.
RowArray make_row_array(const Tensor& tensor, IndexArray row_indices = {});

/// Applies `formula` to each element of `x` and, if it is binary, of `y`. `out` may alias either.
void compute_elements(Context& context, Formula formula, const Tensor& out, const Tensor& x,
                      const Tensor& y, double a = 0, double b = 0);
/// Likewise, into a new tensor. `x` may have any strides.
Tensor map_elements(Context& context, Formula formula, const Tensor& x, double a);

Tensor gather_rows(Context& context, const Tensor& tensor, IndexArray row_indices,
                   std::int64_t count);
/// Copies row `i` to row `row_indices[i]` of `row_count` zero rows. The indices must be distinct.
Tensor scatter_rows(Context& context, const Tensor& rows, IndexArray row_indices,
                    std::int64_t row_count);
/// `first` and `second` may have any strides.
Tensor concatenate_rows(Context& context, const Tensor& first, const Tensor& second);

/// Sums the rows from `splits[i]` up to `splits[i + 1]`, for each `i`. The splits are int32.
Tensor sum_row_ranges(Context& context, const Tensor& rows, const Tensor& splits);

/// Compares numerically: -0 equals 0, and NaN equals nothing. The tensors may have any strides.
/// This and the next three functions synchronize with the GPU.
bool have_equal_elements(Context& context, const Tensor& first, const Tensor& second);
/// Returns the positions of the ones in `flags`, an int64 vector of zeros and ones.
Tensor find_flagged(Context& context, const Tensor& flags);
/// Returns at least -1, also for an empty tensor.
std::int64_t find_max_index(Context& context, const Tensor& indices);
std::int64_t read_index(Context& context, const Tensor& indices, std::int64_t position);

/// Always copies. `indices` may have any strides.
Tensor copy_indices(Context& context, const Tensor& indices, DType dtype);

}  // namespace gradshard::detail
