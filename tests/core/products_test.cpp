#include <algorithm>
#include <cmath>
#include <set>

#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

class Products : public SparseTest {
 protected:
  /// Returns the product of `a`, which is `row_count` x `inner_size`, and `b`.
  static Doubles multiply_dense(std::span<const double> a, std::span<const double> b,
                                std::int64_t row_count, std::int64_t inner_size,
                                std::int64_t column_count) {
    Doubles product(row_count * column_count);
    for (std::int64_t i = 0; i < row_count * inner_size; ++i) {
      for (std::int64_t column = 0; a[i] != 0 && column < column_count; ++column) {
        product[i / inner_size * column_count + column] +=
            a[i] * b[i % inner_size * column_count + column];
      }
    }
    return product;
  }

  static Doubles compute_weighted_sum(Doubles addend, const Doubles& product,
                                      const Factors& factors) {
    std::ranges::transform(addend, product, addend.begin(), [&](double x, double y) {
      return factors.beta * x + factors.alpha * y;
    });
    return addend;
  }

  struct Sizes {
    std::int64_t row_count;
    std::int64_t inner_size;
    std::int64_t column_count;
    std::int64_t nnz = 20;
  };

  static void check_all_products(Random& random, const Sizes& sizes, DType dtype) {
    const auto [row_count, inner_size, column_count, nnz] = sizes;
    SCOPED_TRACE(to_string(dtype) + " " + to_string(Shape{row_count, inner_size, column_count}));
    const CooTensor sparse = make_random_coo(random, {row_count, inner_size}, 2, nnz, dtype);
    const Tensor dense = make_random_dense(random, {inner_size, column_count}, dtype);
    const CooTensor addend = make_random_coo(random, {row_count, column_count}, 2, 20, dtype);
    const Doubles product = multiply_dense(to_dense_doubles(sparse), to_doubles(dense), row_count,
                                           inner_size, column_count);
    const Factors factors{.beta = 0.25, .alpha = -1.5};
    const Doubles sum = compute_weighted_sum(to_dense_doubles(addend), product, factors);

    for (const CooTensor& operand : {sparse, sparse.coalesce()}) {
      EXPECT_TRUE(to_doubles(mm(operand, dense)) == product);
      EXPECT_TRUE(to_dense_doubles(hsmm(operand, dense)) == product);
    }
    EXPECT_TRUE(to_dense_doubles(smm(sparse, copy_with_swapped_strides(dense))) == product);
    EXPECT_TRUE(to_doubles(addmm(addend.to_dense(), sparse, dense, factors)) == sum);
    EXPECT_TRUE(to_dense_doubles(saddmm(addend, sparse, dense, factors)) == sum);
    EXPECT_EQ(saddmm(addend, sparse, dense),
              CooTensor::from_dense(addmm(addend.to_dense(), sparse, dense)));
    for (const Layout layout : {Layout::csr, Layout::csc}) {
      EXPECT_TRUE(to_doubles(addmm(addend.to_dense(), CompressedTensor::from_coo(sparse, layout),
                                   dense, factors)) == sum);
    }
  }
};
INSTANTIATE_ON_DEVICES(Products, kCpuAndGpu);

TEST_P(Products, MatchDenseProductsForLargeMatrices) {
  Random random(1);
  for (const Sizes& sizes : {Sizes{10, 100, 100},
                             {100, 1000, 200},
                             {64, 10'000, 300},
                             {7, 5, 3},
                             {1000, 100, 100},
                             {3000, 64, 300}}) {
    check_all_products(random, sizes, DType::float64);
  }
}

TEST_P(Products, MatchDenseProductsForAnyWidthAndEmptyShapes) {
  Random random(2);
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const Sizes& sizes : {Sizes{9, 8, 1, 200},
                               {300, 90, 1, 6000},
                               {2, 9000, 1, 9000},
                               {4000, 400, 64, 20'000},
                               {9, 8, 127, 200},
                               {40, 3000, 64, 900},
                               {5, 5, 5, 0},
                               {0, 4, 3},
                               {4, 0, 3},
                               {4, 3, 0}}) {
      check_all_products(random, sizes, dtype);
    }
  }
}

TEST_P(Products, BatchedMmAcceptsASharedOrBatchedDenseOperand) {
  const Tensor matrices = make_tensor({1, 0, 0, 2, 0, 3, /**/ 0, 0, 4, 5, 6, 0}, {2, 1, 2, 3});
  Random random(3);
  const Tensor dense = make_random_dense(random, {2, 1, 3, 4});
  for (const Layout layout : {Layout::csr, Layout::csc}) {
    const CompressedTensor batch = CompressedTensor::from_dense(matrices, layout);
    for (int i = 0; i < 2; ++i) {
      EXPECT_EQ(to_doubles(mm(batch, dense)[i]),
                multiply_dense(to_doubles(matrices[i]), to_doubles(dense[i]), 2, 3, 4));
      EXPECT_EQ(to_doubles(mm(batch, dense[1][0])[i]),
                multiply_dense(to_doubles(matrices[i]), to_doubles(dense[1]), 2, 3, 4));
    }
  }
}

TEST_P(Products, AcceptStridedOperandsAndBroadcastTheAddend) {
  const CooTensor sparse = make_coo(2, {0, 1, 1, /**/ 1, 0, 1}, {1, 2, 3}, {2, 2});
  const Tensor sequence = make_tensor({1, 2, 3, 4, 5, 6}, {6});
  EXPECT_EQ(to_doubles(mm(sparse, sequence.strided({2, 2}, {3, 1}))), (Doubles{4, 5, 14, 19}));
  EXPECT_EQ(to_doubles(mm(sparse, sequence.strided({2, 2}, {0, 1}))), (Doubles{1, 2, 5, 10}));
  EXPECT_EQ(to_doubles(mm(sparse, sequence.strided({2, 1}, {2, 0}))), (Doubles{3, 11}));
  const Tensor ones = sequence.strided({2, 2}, {0, 0});
  EXPECT_EQ(to_doubles(addmm(make_tensor({10, 20}, {2}), sparse, ones)), (Doubles{11, 21, 15, 25}));
  EXPECT_EQ(to_doubles(addmm(make_tensor({NAN}, {}), sparse, ones, {.beta = 0})),
            (Doubles{1, 1, 5, 5}));
}

TEST_P(Products, HsmmAndSmmSucceedWhenShapeIsTooLargeToDensify) {
  constexpr std::int64_t kRowCount = 1LL << 50;
  const CooTensor sparse = make_coo(2, {kRowCount - 1, 3, /**/ 0, 0}, {2, 5}, {kRowCount, 1});
  const CooTensor hybrid = hsmm(sparse, make_tensor({1, 10}, {1, 2}));
  EXPECT_EQ(hybrid.sparse_dim(), 1);
  EXPECT_EQ(to_ids(hybrid.indices()), (Ids{3, kRowCount - 1}));
  EXPECT_EQ(to_doubles(hybrid.values()), (Doubles{5, 50, 2, 20}));
  EXPECT_EQ(to_ids(smm(sparse, make_tensor({1, 10}, {1, 2})).indices()),
            (Ids{3, 3, kRowCount - 1, kRowCount - 1, /**/ 0, 1, 0, 1}));
}

TEST_P(Products, MmComputesEveryColumnOfAVeryWideMatrix) {
  constexpr std::int64_t kColumnCount = 1'100'000;
  const Tensor product = mm(make_coo(2, {0, 0}, {3}, {1, 1}),
                            make_tensor(Doubles(kColumnCount, 2), {1, kColumnCount}));
  EXPECT_TRUE(to_doubles(product) == Doubles(kColumnCount, 6));
}

TEST_P(Products, MmIsBitwiseIdenticalAcrossThreadCountsAndInstructionSets) {
  Random random(4);
  const CooTensor sparse = make_random_coo(random, {50, 400}, 2, 9000)
                               .with_values(copy_to_device(random.draw_floats(9000)));
  const Tensor dense = make_matrix(random.draw_floats(400L * 37), 37);
  std::set<std::vector<std::uint32_t>> patterns;
  for (const char* instruction_set : {"baseline", "avx2", "avx512"}) {
    const ScopedEnvironmentVariable limit("GRADSHARD_ISA", instruction_set);
    for (const int thread_count : {1, 2, 3}) {
      Workspace workspace(thread_count);
      patterns.insert(to_bits(to_floats(mm(sparse, dense, {.workspace = &workspace}))));
    }
  }
  EXPECT_EQ(patterns.size(), 1);
}

TEST_P(Products, ReportInvalidArguments) {
  const CooTensor sparse = make_coo(2, {0, 1}, {1}, {2, 2});
  const Tensor dense = make_tensor({1, 2}, {2, 1});
  EXPECT_THAT(get_error_message([&] { mm(make_coo(2, {0, 2}, {1}, {2, 2}), dense); }),
              HasSubstr("index 2 at position 0 is out of range for axis 1"));
  EXPECT_THAT(get_error_message([&] { mm(sparse, dense.transpose(0, 1)); }),
              HasSubstr("(2, 2) by shape (1, 2)"));
  EXPECT_THAT(get_error_message([&] { mm(sparse, dense[0]); }), HasSubstr("cannot multiply"));
  EXPECT_THAT(get_error_message([&] { mm(sparse, make_matrix({1, 2}, 1)); }), HasSubstr("float32"));
  EXPECT_THAT(get_error_message([&] { mm(make_coo(1, {0}, {1, 1}, {2, 2}), dense); }),
              HasSubstr("expected sparse_dim=2"));
  EXPECT_THAT(get_error_message([&] { addmm(make_tensor({1, 2, 3}, {3}), sparse, dense); }),
              HasSubstr("cannot broadcast addend"));
}

}  // namespace
}  // namespace gradshard
