#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

class Compressed : public SparseTest {
 protected:
  /// One 3 x 3 matrix, or a batch of two.
  static CompressedTensor make_compressed(Layout layout, const Ids& splits, const Ids& plain) {
    const Shape batch = splits.size() > 4 ? Shape{2} : Shape{};
    const Shape entry_shape = batch.joined({std::ssize(plain) / batch.numel()});
    return {layout, make_ids(splits).reshape(batch.joined({4})),
            make_ids(plain).reshape(entry_shape),
            make_tensor(Doubles(plain.size(), 1), entry_shape), batch.joined({3, 3})};
  }
};
INSTANTIATE_ON_DEVICES(Compressed, kCpuAndGpu);

TEST_P(Compressed, CsrAndCscLayoutsMatchPyTorch) {
  const Tensor dense = make_tensor({0, 1, 2, /**/ 0, 0, 0, /**/ 3, 0, 4, /**/ 0, 0, 0}, {4, 3});
  const CompressedTensor csr = CompressedTensor::from_dense(dense, Layout::csr);
  EXPECT_EQ(to_ids(csr.compressed_indices()), (Ids{0, 2, 2, 4, 4}));
  EXPECT_EQ(to_ids(csr.plain_indices()), (Ids{1, 2, 0, 2}));
  EXPECT_EQ(to_doubles(csr.values()), (Doubles{1, 2, 3, 4}));
  EXPECT_TRUE(csr.to_coo().is_coalesced());

  const CompressedTensor csc = csr.to_layout(Layout::csc);
  EXPECT_EQ(to_ids(csc.compressed_indices()), (Ids{0, 1, 2, 4}));
  EXPECT_EQ(to_ids(csc.plain_indices()), (Ids{2, 0, 0, 2}));
  EXPECT_EQ(to_doubles(csc.values()), (Doubles{3, 1, 2, 4}));
  EXPECT_FALSE(csc.to_coo().is_coalesced());
  EXPECT_EQ(to_ids(csc.to_coo().indices()), (Ids{2, 0, 0, 2, /**/ 0, 1, 2, 2}));
}

TEST_P(Compressed, ConversionsPreserveValuesForBatchedAndEmptyShapes) {
  Random random(1);
  for (const Shape& shape : {Shape{6, 9},
                             {1, 1},
                             {0, 0},
                             {0, 4},
                             {4, 0},
                             {2, 5, 4},
                             {2, 3, 4, 40},
                             {0, 3, 3},
                             {2, 0, 3}}) {
    // Each matrix has the same number of entries, at different indices.
    const std::int64_t matrix_size = shape.from(shape.rank() - 2).numel();
    Doubles numbers(shape.numel());
    for (std::int64_t first = 0; first < shape.numel(); first += matrix_size) {
      const std::int64_t shift = random.draw_index(matrix_size);
      for (std::int64_t i = 0; i < matrix_size; i += 3)
        numbers[first + (i + shift) % matrix_size] = static_cast<double>(1 + random.draw_index(9));
    }
    for (const Layout layout : {Layout::csr, Layout::csc}) {
      const Tensor dense = make_tensor(numbers, shape, kValueTypes[random.draw_index(4)]);
      SCOPED_TRACE(dense);
      const CompressedTensor converted = CompressedTensor::from_dense(dense, layout);
      const CompressedTensor checked(layout, converted.compressed_indices(),
                                     copy_with_swapped_strides(converted.plain_indices()),
                                     copy_with_swapped_strides(converted.values()), shape);
      EXPECT_EQ(to_doubles(checked.to_dense()), numbers);
      EXPECT_EQ(to_dense_doubles(checked.to_coo()), numbers);
      EXPECT_EQ(to_doubles(checked.to(Device::cpu()).to_dense()), numbers);
      EXPECT_EQ(to_doubles(checked.to_layout(Layout::csr).to_layout(Layout::csc).to_dense()),
                numbers);
      EXPECT_EQ(to_doubles(checked.transpose().to_dense()),
                to_doubles(dense.transpose(shape.rank() - 2, shape.rank() - 1)));
      EXPECT_EQ(to_doubles(sparse_mask(dense, checked).values()), to_doubles(converted.values()));
    }
  }
}

TEST_P(Compressed, FromCooSumsDuplicatesAndKeepsTheIndexType) {
  Random random(2);
  for (int iteration = 0; iteration < 8; ++iteration) {
    const CooTensor tensor = make_random_coo(random, {30, 7}, 2, 50);
    const auto converted =
        CompressedTensor::from_coo(tensor, iteration % 2 == 0 ? Layout::csr : Layout::csc);
    EXPECT_EQ(converted.to_coo(), tensor);
    EXPECT_EQ(converted.compressed_indices().dtype(), tensor.indices().dtype());
  }
  EXPECT_THAT(get_error_message([] {
                CompressedTensor::from_dense(make_tensor({1, 0, 1, 1}, {2, 1, 2}), Layout::csr);
              }),
              HasSubstr("matrix 0 has 1, matrix 1 has 2"));
  EXPECT_THAT(get_error_message([] {
                CompressedTensor::from_coo(make_coo(2, {0, 3}, {1}, {9, 3}), Layout::csc);
              }),
              HasSubstr("axis 1"));
}

TEST_P(Compressed, ConstructorReportsInvalidIndices) {
  const auto get_index_error = [](const Ids& splits, const Ids& plain,
                                  Layout layout = Layout::csr) {
    return get_error_message([&] { make_compressed(layout, splits, plain); });
  };
  EXPECT_EQ(get_index_error({1, 1, 1, 1}, {0}), "crow_indices: 1 at position 0 must be 0");
  EXPECT_EQ(get_index_error({0, 3, 2, 4}, {0, 1, 2, 0}),
            "crow_indices: 2 at position 2 is less than the previous split");
  EXPECT_EQ(get_index_error({0, 1, 1, 2}, {0}, Layout::csc),
            "ccol_indices: 2 at position 3 must equal the element count 1");
  EXPECT_EQ(get_index_error({0, 1, 1, 2}, {0, 3}),
            "col_indices: 3 at position 1 is out of range for size 3");
  EXPECT_EQ(get_index_error({0, 1, 1, 2}, {-1, 0}, Layout::csc),
            "row_indices: -1 at position 0 is out of range for size 3");
  EXPECT_EQ(get_index_error({0, 2, 2, 2}, {1, 1}),
            "col_indices: 1 at position 1 is out of order or repeated");
  EXPECT_EQ(get_index_error({0, 1, 2, 2, /**/ 0, 0, 2, 2}, {2, 1, /**/ 2, 1}),
            "col_indices: 1 at position 3 is out of order or repeated");

  const Tensor single_value = make_tensor({1}, {1});
  EXPECT_THAT(get_error_message([&] {
                CompressedTensor(Layout::csr, make_ids({0, 1}), make_ids({0}), single_value,
                                 {2, 2});
              }),
              HasSubstr("shape (3)"));
  EXPECT_THAT(get_error_message([&] {
                CompressedTensor(Layout::csr, make_ids({0, 1}), make_tensor({0}, {1}, DType::int32),
                                 single_value, {1, 1});
              }),
              HasSubstr("int32"));
  EXPECT_THAT(get_error_message([&] {
                CompressedTensor(Layout::csr, make_ids({0, 1}), make_ids({0}), single_value, {1});
              }),
              HasSubstr("shape (1)"));
}

TEST_P(Compressed, ConstructorCopiesIndicesAsReadOnly) {
  const Tensor columns = make_ids({1});
  const CompressedTensor tensor(Layout::csr, make_ids({0, 1}), columns, make_tensor({5}, {1}),
                                {1, 2});
  columns.copy_from(Ids{99});
  EXPECT_EQ(to_doubles(tensor.to_dense()), (Doubles{0, 5}));
  EXPECT_FALSE(tensor.plain_indices().is_writable());
}

}  // namespace
}  // namespace gradshard
