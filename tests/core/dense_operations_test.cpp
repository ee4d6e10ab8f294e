#include <algorithm>
#include <numeric>

#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

using DenseOperations = SparseTest;
INSTANTIATE_ON_DEVICES(DenseOperations, kCpuAndGpu);

TEST_P(DenseOperations, AddAndSparseMaskMatchReferenceForAnyStrides) {
  Random random(1);
  for (const Shape& sparse_sizes :
       {Shape{5, 6}, {10, 10, 10}, {50, 30, 20}, {5, 5, 5, 5, 5, 5}, {}}) {
    for (const Shape& dense_sizes : {Shape{}, {2}, {2, 3}}) {
      const Shape shape = sparse_sizes.joined(dense_sizes);
      const DType dtype = kValueTypes[random.draw_index(4)];
      SCOPED_TRACE(to_string(dtype) + " " + to_string(shape));
      const CooTensor sparse = make_random_coo(random, shape, sparse_sizes.rank(), 10, dtype);
      const Tensor contiguous = make_random_dense(random, shape, dtype);
      const double alpha = dtype == DType::float32 ? 0.375 : -2;
      Doubles sum = to_doubles(contiguous);
      std::ranges::transform(sum, to_dense_doubles(sparse), sum.begin(),
                             [=](double x, double y) { return x + alpha * y; });
      Doubles masked = to_dense_doubles(sparse.with_values(
          make_tensor(Doubles(sparse.values().numel(), 1), sparse.values().shape())));
      std::ranges::transform(masked, to_doubles(contiguous), masked.begin(), std::multiplies());

      for (const Tensor& dense : {copy_with_swapped_strides(contiguous), contiguous}) {
        EXPECT_EQ(to_dense_doubles(sparse_mask(dense, sparse)), masked);
        EXPECT_EQ(to_doubles(add(dense, sparse, alpha)), sum);
        add_in_place(dense, sparse, alpha);
        EXPECT_EQ(to_doubles(dense), sum);
      }
    }
  }
}

TEST_P(DenseOperations, SparseMaskKeepsDuplicatesAndOrder) {
  const Ids indices{1, 3, 3, 0, 4, /**/ 2, 1, 1, 2, 3};
  Doubles sequence(20);
  std::ranges::iota(sequence, 1);
  const CooTensor result =
      sparse_mask(make_tensor(sequence, {5, 4}), make_coo(2, indices, {1, 2, 3, 4, 0}, {5, 4}));
  EXPECT_EQ(to_ids(result.indices()), indices);
  EXPECT_EQ(to_doubles(result.values()), (Doubles{7, 14, 14, 3, 20}));
  EXPECT_FALSE(result.is_coalesced());

  Doubles pairs;
  for (const double number : sequence) pairs.insert(pairs.end(), {number, -number});
  EXPECT_EQ(to_doubles(sparse_mask(make_tensor(pairs, {5, 4, 2}),
                                   make_coo(2, indices, Doubles(10), {5, 4, 2}))
                           .values()),
            (Doubles{7, -7, 14, -14, 14, -14, 3, -3, 20, -20}));
}

TEST_P(DenseOperations, SparseMaskReadsOnlyItsEntries) {
  constexpr std::int64_t kAxisSize = 1LL << 30;
  const Tensor large_view = make_tensor({7}, {1}).strided({kAxisSize, kAxisSize}, {0, 0});
  EXPECT_EQ(
      to_doubles(sparse_mask(large_view, make_coo(2, {5, kAxisSize - 1}, {0}, large_view.shape()))
                     .values()),
      Doubles{7});
}

TEST_P(DenseOperations, AddInPlaceChangesNothingWhenInputIsInvalid) {
  const Tensor dense = make_tensor({1, 2}, {2});
  EXPECT_THAT(get_error_message([&] { add_in_place(dense, make_coo(1, {0, 2}, {1, 1}, {2})); }),
              HasSubstr("index 2 at position 1"));
  EXPECT_THAT(get_error_message([&] { sparse_mask(dense, make_coo(1, {-1}, {1}, {2})); }),
              HasSubstr("index -1"));
  EXPECT_THAT(get_error_message([&] { add_in_place(dense, make_coo(1, {0}, {1}, {3})); }),
              HasSubstr("(3)"));
  EXPECT_THAT(
      get_error_message([&] { add_in_place(dense.strided({2}, {0}), make_coo(1, {0}, {1}, {2})); }),
      HasSubstr("strides"));
  EXPECT_EQ(to_doubles(dense), (Doubles{1, 2}));
}

TEST_P(DenseOperations, SparseToDenseSumsDuplicatesWithInferredOrExplicitFirstDim) {
  const Tensor indices = make_tensor({2, 4, 999, 2}, {4}, DType::int32);
  const Tensor values = make_tensor({1, 2, 6, 7}, {4}, DType::int32);
  Doubles expected(1000);
  expected[2] = 8;
  expected[4] = 2;
  expected[999] = 6;
  EXPECT_EQ(sparse_to_dense(indices, values).dtype(), DType::int32);
  EXPECT_EQ(to_doubles(sparse_to_dense(indices, values)), expected);
  expected.resize(1500);
  EXPECT_EQ(to_doubles(sparse_to_dense(indices, values, 1500)), expected);
  EXPECT_EQ(to_doubles(sparse_to_dense_like(indices, values, Floats(1500))), expected);
  EXPECT_EQ(sparse_to_dense(make_ids({}), make_tensor({}, {0, 3})).shape(), (Shape{0, 3}));

  EXPECT_THAT(get_error_message([&] { sparse_to_dense(indices, values.slice(0, 3)); }),
              HasSubstr("4 indices"));
  EXPECT_THAT(get_error_message([&] { sparse_to_dense(indices, values, 999); }),
              HasSubstr("index 999 at position 2"));
  EXPECT_THAT(get_error_message([&] { sparse_to_dense(make_ids({-5}), make_tensor({1}, {1})); }),
              HasSubstr("index -5"));
  EXPECT_THROW(sparse_to_dense(make_ids({1LL << 60}), make_tensor({1}, {1})), OutOfMemory);
}

TEST(SparseToDenseType, InfersResultFromShapesAndDtypes) {
  const TensorType indices{{4}, DType::int32};
  const TensorType values{{4, 2}, DType::int32};
  EXPECT_EQ(sparse_to_dense_type(indices, values, 1500), (TensorType{{1500, 2}, DType::int32}));
  EXPECT_EQ(sparse_to_dense_type(indices, values).shape, (Shape{TensorType::kUnknown, 2}));
  EXPECT_THROW(sparse_to_dense_type(indices, {{3, 2}}), InvalidArgument);
  EXPECT_THROW(sparse_to_dense_type({{4}, DType::float32}, values), InvalidArgument);
}

}  // namespace
}  // namespace gradshard
