#pragma once

#include <array>
#include <vector>

#include "tests/support/device_fixture.h"

namespace gradshard {

using Doubles = std::vector<double>;

/// Returns the elements of a tensor of any dtype, in row-major order.
Doubles to_doubles(const Tensor& tensor);
/// Converts to dense without using the library's conversion.
Doubles to_dense_doubles(const CooTensor& tensor);
/// Fails if `is_coalesced()` is true but the indices are not strictly increasing.
void expect_valid_coalesced_flag(const CooTensor& tensor);

class SparseTest : public DeviceTest {
 protected:
  static constexpr std::array kValueTypes{DType::float32, DType::float64, DType::int32,
                                          DType::int64};

  /// Returns a tensor on the test's device.
  static Tensor make_tensor(const Doubles& elements, const Shape& shape,
                            DType dtype = DType::float64);
  static CooTensor make_coo(int sparse_dim, const Ids& indices, const Doubles& values,
                            const Shape& shape);

  // Random values are small integers, so that sums and products are exact in every dtype.
  static Tensor make_random_dense(Random& random, const Shape& shape, DType dtype = DType::float64);
  /// The result has a duplicate entry if `nnz` > 1, and either int32 or int64 indices.
  static CooTensor make_random_coo(Random& random, const Shape& shape, int sparse_dim,
                                   std::int64_t nnz, DType dtype = DType::float64);
  /// Returns the same elements, with the first and last axes swapped in memory.
  static Tensor copy_with_swapped_strides(const Tensor& tensor);
};

}  // namespace gradshard
