#include <cmath>

#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

using Coo = SparseTest;
INSTANTIATE_ON_DEVICES(Coo, kCpuAndGpu);

TEST_P(Coo, ConstructorSharesArraysAndInfersTheSmallestShape) {
  Random random(1);
  const CooTensor original = make_random_coo(random, {100, 100, 100}, 3, 10);
  EXPECT_EQ(original.nnz(), 10);
  EXPECT_EQ(original.shape(), (Shape{100, 100, 100}));
  const CooTensor inferred(original.indices(), original.values());
  EXPECT_EQ(inferred.indices().raw(), original.indices().raw());
  EXPECT_EQ(inferred.values().raw(), original.values().raw());

  const Tensor indices = make_ids({0, 7, /**/ 3, 1}).reshape({2, 2});
  EXPECT_EQ(CooTensor(indices, make_tensor(Doubles(10), {2, 5})).shape(), (Shape{8, 4, 5}));
  EXPECT_EQ(CooTensor(make_ids({}).reshape({2, 0}), make_tensor({}, {0})).shape(), (Shape{0, 0}));
  EXPECT_THAT(get_error_message(
                  [] { CooTensor(make_ids({4, -2}).reshape({1, 2}), make_tensor({1, 1}, {2})); }),
              HasSubstr("index -2 at position 1"));
}

TEST_P(Coo, ConstructorAcceptsNoEntriesOrNoSparseDimension) {
  const CooTensor empty;
  EXPECT_EQ(empty.indices().numel(), 0);
  EXPECT_EQ(empty.values().numel(), 0);
  EXPECT_EQ(to_doubles(CooTensor::zeros({2, 1}, DType::int32, get_device()).to_dense()),
            (Doubles{0, 0}));

  const CooTensor scalar(make_ids({}).reshape({0, 3}), make_tensor({1, 2, 4}, {3}), {});
  EXPECT_EQ(scalar.coalesce().nnz(), 1);
  EXPECT_EQ(scalar.to_dense().shape(), Shape{});
  EXPECT_EQ(to_doubles(scalar.to_dense()), Doubles{7});
}

TEST_P(Coo, ConstructorRejectsMismatchedArrays) {
  const Tensor indices = make_ids({0, 1}).reshape({1, 2});
  EXPECT_THAT(get_error_message([&] { CooTensor(indices, make_tensor({1}, {1}), {2}); }),
              HasSubstr("shape (2), not (1)"));
  EXPECT_THAT(get_error_message([&] { CooTensor(indices, make_tensor({1, 2}, {2}), {}); }),
              HasSubstr("1 sparse"));
  EXPECT_THAT(get_error_message([&] { CooTensor(indices[0], make_tensor({1, 2}, {2}), {2}); }),
              HasSubstr("matrix"));
  EXPECT_THAT(get_error_message(
                  [&] { CooTensor(indices, copy_to_device(std::vector<std::byte>(2)), {2}); }),
              HasSubstr("numbers"));
}

TEST_P(Coo, ToDenseReturnsTheSameValuesWhenRepeated) {
  const CooTensor fully_sparse =
      make_coo(3, {0, 1, 2, 2, /**/ 0, 0, 0, 3, /**/ 0, 0, 1, 4}, {2, 1, 3, 4}, {3, 4, 5});
  Doubles expected(60);
  expected[0] = 2;
  expected[20] = 1;
  expected[41] = 3;
  expected[59] = 4;
  for (int iteration = 0; iteration < 4; ++iteration)
    EXPECT_EQ(to_doubles(fully_sparse.to_dense()), expected);

  const CooTensor hybrid =
      make_coo(2, {0, 1, 2, 2, /**/ 0, 0, 0, 3}, {2, 3, 1, 2, 3, 4, 4, 5}, {3, 4, 2});
  EXPECT_EQ(to_doubles(hybrid.to_dense()),
            (Doubles{2, 3, 0, 0, 0, 0, 0, 0, 1, 2, 0, 0, 0, 0, 0, 0, 3, 4, 0, 0, 0, 0, 4, 5}));
}

TEST_P(Coo, FromDenseKeepsEachNonzeroBlock) {
  const Tensor dense = make_tensor({0, -0.0, 0, 5, NAN, 0}, {3, 2});
  EXPECT_EQ(to_ids(CooTensor::from_dense(dense).indices()), (Ids{1, 2, /**/ 1, 0}));
  EXPECT_EQ(to_ids(CooTensor::from_dense(dense, 1).indices()), (Ids{1, 2}));
  EXPECT_EQ(to_ids(CooTensor::from_dense(dense.transpose(0, 1)).indices()), (Ids{0, 1, /**/ 2, 1}));
  EXPECT_THROW(CooTensor::from_dense(dense, 3), InvalidArgument);
}

TEST_P(Coo, CoalesceSortsDistinctEntriesWithTheirBlocks) {
  const Ids indices{1,       0,  35, 14, 39, 6,  71, 66, 40, 27,
                    /**/ 92, 31, 62, 50, 22, 65, 89, 74, 56, 34};
  const Ids sorted{0,       1,  6,  14, 27, 35, 39, 40, 66, 71,
                   /**/ 31, 92, 65, 50, 34, 62, 22, 56, 74, 89};
  const Doubles order{2, 1, 6, 4, 10, 3, 5, 9, 8, 7};
  for (const Shape& shape : {Shape{100, 100}, Shape{100, 100, 2}}) {
    Doubles values;
    Doubles expected;
    for (int entry = 0; entry < 10; ++entry) {
      for (int column = 0; column < shape.from(2).numel(); ++column) {
        values.push_back(entry + 1 + column);
        expected.push_back(order[entry] + column);
      }
    }
    const CooTensor result = make_coo(2, indices, values, shape).coalesce();
    EXPECT_EQ(to_ids(result.indices()), sorted);
    EXPECT_EQ(to_doubles(result.values()), expected);
  }

  const Ids indices_3d{2, 0, 2, 1, /**/ 0, 0, 3, 0, /**/ 1, 0, 4, 0};
  const CooTensor fully_sparse = make_coo(3, indices_3d, {3, 2, 4, 1}, {3, 4, 5}).coalesce();
  EXPECT_EQ(to_ids(fully_sparse.indices()), (Ids{0, 1, 2, 2, /**/ 0, 0, 0, 3, /**/ 0, 0, 1, 4}));
  EXPECT_EQ(to_doubles(fully_sparse.values()), (Doubles{2, 1, 3, 4}));
  EXPECT_EQ(to_doubles(make_coo(3, indices_3d, {3, 3, 3, 2, 2, 2, 4, 4, 4, 1, 1, 1}, {3, 4, 5, 3})
                           .coalesce()
                           .values()),
            (Doubles{2, 2, 2, 1, 1, 1, 3, 3, 3, 4, 4, 4}));
}

TEST_P(Coo, CoalesceSumsThreeEntriesAtOneIndex) {
  const Ids indices{0, 0, 2, 0, /**/ 0, 0, 3, 0, /**/ 0, 0, 4, 0};
  const CooTensor fully_sparse = make_coo(3, indices, {3, 2, 4, 1}, {3, 4, 5}).coalesce();
  EXPECT_EQ(to_ids(fully_sparse.indices()), (Ids{0, 2, /**/ 0, 3, /**/ 0, 4}));
  EXPECT_EQ(to_doubles(fully_sparse.values()), (Doubles{6, 4}));
  EXPECT_EQ(to_doubles(make_coo(3, indices, {3, 2, 3, 2, 1, 1, 4, 3, 4, 1, 1, 1}, {3, 4, 5, 3})
                           .coalesce()
                           .values()),
            (Doubles{6, 4, 5, 4, 3, 4}));
}

TEST_P(Coo, TransposeSwapsTwoSparseOrTwoDenseAxes) {
  Random random(2);
  CooTensor tensor = make_random_coo(random, {5, 4, 3, 5, 2, 3}, 4, 20).coalesce();
  for (const auto& [axis, other_axis] :
       {std::pair{0, 1}, {0, 2}, {0, 3}, {1, 2}, {1, 3}, {2, 3}, {5, 4}, {1, 1}}) {
    const Tensor expected = tensor.to_dense().transpose(axis, other_axis);
    EXPECT_EQ(to_dense_doubles(tensor.coalesce().transpose(axis, other_axis)),
              to_doubles(expected));
    tensor.transpose_in_place(axis, other_axis);
    EXPECT_EQ(tensor.shape(), expected.shape());
    EXPECT_EQ(to_dense_doubles(tensor), to_doubles(expected));
  }
  EXPECT_THAT(get_error_message([&] { tensor.transpose(0, 4); }), HasSubstr("one is dense"));
  EXPECT_THAT(get_error_message([&] { tensor.transpose(0, 6); }), HasSubstr("no axis 6"));
}

TEST_P(Coo, CoalesceAndCloneCopyTheValues) {
  const CooTensor tensor = make_coo(1, {1, 0}, {1, 2}, {2}).coalesce();
  tensor.coalesce().multiply_in_place(5);
  tensor.clone().multiply_in_place(5);
  EXPECT_EQ(to_doubles(tensor.values()), (Doubles{2, 1}));
}

TEST_P(Coo, CoalesceSortsRowMajorAndSumsOutOfPlace) {
  const CooTensor input =
      make_coo(3, {2, 0, 2, 0, /**/ 3, 1, 0, 1, /**/ 4, 2, 1, 2}, {4, 2, 3, 5}, {3, 4, 5});
  const CooTensor result = input.coalesce();
  EXPECT_EQ(to_ids(result.indices()), (Ids{0, 2, 2, /**/ 1, 0, 3, /**/ 2, 1, 4}));
  EXPECT_EQ(to_doubles(result.values()), (Doubles{7, 3, 4}));
  EXPECT_TRUE(result.is_coalesced());
  EXPECT_FALSE(input.is_coalesced());
  EXPECT_EQ(to_doubles(input.values()), (Doubles{4, 2, 3, 5}));
}

TEST_P(Coo, CoalesceSumsDenseBlocksOfAHybridTensor) {
  const CooTensor result = make_coo(1, {1, 0, 1}, {1, 2, 3, 4, 5, 6}, {2, 1, 2}).coalesce();
  EXPECT_EQ(result.values().shape(), (Shape{2, 1, 2}));
  EXPECT_EQ(to_doubles(result.values()), (Doubles{3, 4, 6, 8}));
}

TEST_P(Coo, CoalesceReturnsReadOnlyIndices) {
  const CooTensor result = make_coo(1, {1, 0}, {1, 2}, {2}).coalesce();
  EXPECT_FALSE(result.indices().is_writable());
  EXPECT_FALSE(result.to(Device::cpu()).indices().is_writable());
}

TEST_P(Coo, CoalesceSupportsLargeShapesUnlessKeysOverflow) {
  constexpr std::int64_t kAxisSize = 1LL << 31;
  const CooTensor result = make_coo(2, {kAxisSize - 1, 0, kAxisSize - 1, /**/ 5, 9, 5}, {1, 2, 3},
                                    {kAxisSize, kAxisSize})
                               .coalesce();
  EXPECT_EQ(to_ids(result.indices()), (Ids{0, kAxisSize - 1, 9, 5}));
  EXPECT_EQ(to_doubles(result.values()), (Doubles{2, 4}));
  EXPECT_THAT(get_error_message([] { make_coo(3, {0, 0, 0}, {1}, {kAxisSize, kAxisSize, 4}); }),
              HasSubstr("2^63"));
}

TEST_P(Coo, CoalesceReportsAnOutOfRangeIndex) {
  EXPECT_THAT(get_error_message([] { make_coo(2, {0, 1, /**/ 2, 3}, {1, 1}, {2, 3}).coalesce(); }),
              HasSubstr("index 3 at position 1 is out of range for axis 1"));
}

TEST_P(Coo, SelectedRowsRoundTripSharesMemory) {
  const SelectedRows original = make_selected_rows({3, 1, 3}, {1, 2, 3, 4, 5, 6}, 5, 2);
  const CooTensor tensor = original.to_coo();
  EXPECT_EQ(tensor.shape(), (Shape{5, 2}));
  EXPECT_EQ(tensor.sparse_dim(), 1);
  EXPECT_FALSE(tensor.is_coalesced());
  EXPECT_EQ(to_doubles(tensor.coalesce().values()), to_doubles(original.merge().values()));

  const SelectedRows round_trip = tensor.to_selected_rows();
  EXPECT_EQ(to_ids(round_trip.rows()), (Ids{3, 1, 3}));
  EXPECT_EQ(round_trip.values().raw(), original.values().raw());
  EXPECT_EQ(round_trip.height(), 5);
}

TEST_P(Coo, ToSelectedRowsZeroFillsRowsWhenBothAxesAreSparse) {
  const SelectedRows result =
      make_coo(2, {4, 1, 4, /**/ 2, 0, 2}, {1, 2, 3}, {5, 3}).to_selected_rows();
  EXPECT_EQ(to_ids(result.rows()), (Ids{1, 4}));
  EXPECT_EQ(to_doubles(result.values()), (Doubles{2, 0, 0, 0, 0, 4}));
  EXPECT_THAT(get_error_message([] { make_coo(1, {0}, {1}, {3}).to_selected_rows(); }),
              HasSubstr("matrix"));
}

}  // namespace
}  // namespace gradshard
