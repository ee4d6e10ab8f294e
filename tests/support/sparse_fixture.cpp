#include "tests/support/sparse_fixture.h"

#include <algorithm>

namespace gradshard {
namespace {

template <class Body>
void dispatch_dtype(DType dtype, const Body& body) {
  if (dtype == DType::float32) body(float{});
  if (dtype == DType::float64) body(double{});
  if (dtype == DType::int32) body(std::int32_t{});
  if (dtype == DType::int64) body(std::int64_t{});
}

Ids get_linear_offsets(const CooTensor& tensor) {
  const Ids indices = to_ids(tensor.indices());
  Ids offsets(tensor.nnz());
  for (int axis = 0; axis < tensor.sparse_dim(); ++axis) {
    for (std::int64_t i = 0; i < tensor.nnz(); ++i) {
      offsets[i] = offsets[i] * tensor.shape()[axis] + indices[axis * tensor.nnz() + i];
    }
  }
  return offsets;
}

}  // namespace

Doubles to_doubles(const Tensor& tensor) {
  Doubles numbers;
  dispatch_dtype(tensor.dtype(), [&]<class T>(T) {
    const std::vector<T> elements = tensor.to_vector<T>();
    numbers.assign(elements.begin(), elements.end());
  });
  return numbers;
}

Doubles to_dense_doubles(const CooTensor& tensor) {
  expect_valid_coalesced_flag(tensor);
  const Ids offsets = get_linear_offsets(tensor);
  const Doubles values = to_doubles(tensor.values());
  const std::int64_t block_size = tensor.shape().from(tensor.sparse_dim()).numel();
  Doubles dense(tensor.shape().numel());
  for (std::size_t i = 0; i < values.size(); ++i) {
    dense.at(offsets[i / block_size] * block_size + i % block_size) += values[i];
  }
  return dense;
}

void expect_valid_coalesced_flag(const CooTensor& tensor) {
  const Ids offsets = get_linear_offsets(tensor);
  const bool is_increasing =
      std::ranges::adjacent_find(offsets, std::greater_equal()) == offsets.end();
  EXPECT_TRUE(is_increasing || !tensor.is_coalesced()) << tensor;
}

Tensor SparseTest::make_tensor(const Doubles& elements, const Shape& shape, DType dtype) {
  Tensor tensor;
  dispatch_dtype(dtype, [&]<class T>(T) {
    tensor = copy_to_device({std::vector<T>(elements.begin(), elements.end()), shape});
  });
  return tensor;
}

CooTensor SparseTest::make_coo(int sparse_dim, const Ids& indices, const Doubles& values,
                               const Shape& shape) {
  const std::int64_t nnz = std::ssize(indices) / sparse_dim;
  return {make_ids(indices).reshape({sparse_dim, nnz}),
          make_tensor(values, Shape{nnz}.joined(shape.from(sparse_dim))), shape};
}

Tensor SparseTest::make_random_dense(Random& random, const Shape& shape, DType dtype) {
  Doubles numbers(shape.numel());
  for (double& number : numbers) number = static_cast<double>(random.draw_index(19) - 9);
  return make_tensor(numbers, shape, dtype);
}

CooTensor SparseTest::make_random_coo(Random& random, const Shape& shape, int sparse_dim,
                                      std::int64_t nnz, DType dtype) {
  if (shape.first(sparse_dim).numel() == 0) nnz = 0;
  Doubles indices;
  for (int axis = 0; axis < sparse_dim; ++axis) {
    Ids axis_indices = random.draw_uniform_ids(nnz, shape[axis]);
    if (nnz > 1) axis_indices.back() = axis_indices.front();
    indices.insert(indices.end(), axis_indices.begin(), axis_indices.end());
  }
  const DType index_type = random.draw_index(2) == 0 ? DType::int32 : DType::int64;
  return {make_tensor(indices, {sparse_dim, nnz}, index_type),
          make_random_dense(random, Shape{nnz}.joined(shape.from(sparse_dim)), dtype), shape};
}

Tensor SparseTest::copy_with_swapped_strides(const Tensor& tensor) {
  if (tensor.rank() == 0) return copy_to_device(tensor);
  return copy_to_device(tensor.transpose(0, tensor.rank() - 1)).transpose(0, tensor.rank() - 1);
}

}  // namespace gradshard
