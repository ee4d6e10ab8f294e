#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

class CooArithmetic : public SparseTest {
 protected:
  using PairCheck = std::function<void(const CooTensor& a, const CooTensor& b)>;

  /// Pairs that share some entries, of many shapes and every type, coalesced or not.
  static void for_each_random_pair(const PairCheck& check,
                                   std::span<const DType> dtypes = kValueTypes) {
    const std::vector<std::pair<Shape, int>> shapes{{{5, 6}, 2},
                                                    {{10, 10, 10}, 3},
                                                    {{50, 30, 20}, 3},
                                                    {{5, 5, 5, 5, 5, 5}, 6},
                                                    {{5, 6, 2, 3}, 2},
                                                    {{10, 10, 10, 3}, 3},
                                                    {{50, 30, 20, 2}, 3},
                                                    {{5, 5, 5, 5, 5, 5, 2}, 6},
                                                    {{3}, 1},
                                                    {{7, 70}, 1},
                                                    {{4, 0}, 2},
                                                    {{4, 0}, 1},
                                                    {{3, 2}, 0},
                                                    {{}, 0}};
    Random random(1);
    for (const auto& [shape, sparse_dim] : shapes) {
      for (const DType dtype : dtypes) {
        SCOPED_TRACE(to_string(dtype) + " " + to_string(shape));
        const CooTensor a = make_random_coo(random, shape, sparse_dim, 9, dtype);
        CooTensor b = make_random_coo(random, shape, sparse_dim, random.draw_index(13), dtype);
        if (random.draw_index(4) > 0)
          b += a.with_values(make_random_dense(random, a.values().shape(), dtype));
        check(a, b);
        check(a.coalesce(), b.coalesce());
        check(
            {copy_with_swapped_strides(a.indices()), copy_with_swapped_strides(a.values()), shape},
            b.coalesce());
      }
    }
  }

  static Doubles compute_expected(const CooTensor& a, const CooTensor& b,
                                  const std::function<double(double, double)>& formula) {
    Doubles result = to_dense_doubles(a);
    std::ranges::transform(result, to_dense_doubles(b), result.begin(), formula);
    return result;
  }

  static constexpr std::array kFloatTypes{DType::float32, DType::float64};
};
INSTANTIATE_ON_DEVICES(CooArithmetic, kCpuAndGpu);

TEST_P(CooArithmetic, DenseRoundTripPreservesValues) {
  for_each_random_pair([](const CooTensor& a, const CooTensor& /*b*/) {
    const Tensor dense = a.to_dense();
    EXPECT_EQ(dense.shape(), a.shape());
    EXPECT_EQ(to_doubles(dense), to_dense_doubles(a));
    EXPECT_EQ(to_dense_doubles(CooTensor::from_dense(dense, a.sparse_dim())), to_dense_doubles(a));
  });
}

TEST_P(CooArithmetic, AddSubtractAndMultiplyMatchDenseResults) {
  for_each_random_pair([](const CooTensor& a, const CooTensor& b) {
    const Doubles before = to_dense_doubles(a);
    std::array in_place{a, a, a};
    EXPECT_EQ(to_dense_doubles(a + b), compute_expected(a, b, std::plus()));
    EXPECT_EQ(to_dense_doubles(in_place[0] += b), compute_expected(a, b, std::plus()));
    EXPECT_EQ(to_dense_doubles(a - b), compute_expected(a, b, std::minus()));
    EXPECT_EQ(to_dense_doubles(in_place[1] -= b), compute_expected(a, b, std::minus()));
    EXPECT_EQ(to_dense_doubles(a * b), compute_expected(a, b, std::multiplies()));
    EXPECT_EQ(to_dense_doubles(in_place[2] *= b), compute_expected(a, b, std::multiplies()));
    EXPECT_EQ(to_dense_doubles(a), before);
    if (a.is_coalesced() && b.is_coalesced()) EXPECT_TRUE((a + b).is_coalesced());
  });
}

TEST_P(CooArithmetic, ScalePowAndZeroMatchDenseResults) {
  for_each_random_pair([](const CooTensor& a, const CooTensor& /*b*/) {
    EXPECT_EQ(to_dense_doubles(a * -3),
              compute_expected(a, a, [](double x, double) { return x * -3; }));
    EXPECT_EQ(to_dense_doubles(a.pow(2)), compute_expected(a, a, std::multiplies()));
    EXPECT_THAT(
        to_dense_doubles(a.pow(3)),
        testing::Pointwise(testing::DoubleNear(0.5),
                           compute_expected(a, a, [](double x, double) { return x * x * x; })));
    const CooTensor zeroed = a.clone().zero();
    EXPECT_EQ(zeroed.nnz(), 0);
    EXPECT_EQ(to_doubles(zeroed.to_dense()), Doubles(a.shape().numel()));
  });
}

TEST_P(CooArithmetic, ScalingFloatsMatchesDenseResultsInAndOutOfPlace) {
  for_each_random_pair(
      [](const CooTensor& a, const CooTensor& /*b*/) {
        const Doubles expected_product =
            compute_expected(a, a, [](double x, double) { return x * 37.5; });
        const auto is_near_quotient =
            testing::Pointwise(testing::DoubleNear(1e-6),
                               compute_expected(a, a, [](double x, double) { return x / 37.5; }));
        EXPECT_EQ(to_dense_doubles(37.5 * a), expected_product);
        EXPECT_THAT(to_dense_doubles(a / 37.5), is_near_quotient);

        const CooTensor alias = a.with_values(copy_with_swapped_strides(a.values()));
        CooTensor(alias).multiply_in_place(37.5);
        EXPECT_EQ(to_dense_doubles(alias), expected_product);
        CooTensor copy = a.clone();
        EXPECT_THAT(to_dense_doubles(copy /= 37.5), is_near_quotient);
      },
      kFloatTypes);
}

TEST_P(CooArithmetic, NormAndClipSumDuplicatesFirst) {
  for_each_random_pair(
      [](const CooTensor& a, const CooTensor& /*b*/) {
        const Doubles magnitudes =
            compute_expected(a, a, [](double x, double) { return std::abs(x); });
        const double expected_norm = std::sqrt(
            std::inner_product(magnitudes.begin(), magnitudes.end(), magnitudes.begin(), 0.0));
        EXPECT_DOUBLE_EQ(a.norm(), expected_norm);
        EXPECT_NEAR(a.norm(1), std::reduce(magnitudes.begin(), magnitudes.end()), 1e-9);
        EXPECT_NEAR(a.norm(INFINITY), magnitudes.empty() ? 0 : std::ranges::max(magnitudes), 1e-9);

        EXPECT_THAT(to_dense_doubles(a.clip_norm(2)),
                    testing::Pointwise(testing::DoubleNear(1e-6),
                                       compute_expected(a, a, [&](double x, double) {
                                         return x * std::min(1.0, 2 / expected_norm);
                                       })));
        EXPECT_EQ(to_dense_doubles(a.clip_norm(1e9)), to_dense_doubles(a));
        EXPECT_EQ(to_dense_doubles(a.clip_values(4)), compute_expected(a, a, [](double x, double) {
                    return std::clamp(x, -4.0, 4.0);
                  }));
      },
      kFloatTypes);
  EXPECT_EQ(to_dense_doubles(make_coo(1, {1, 1}, {3, 4}, {2}).clip_norm(5)), (Doubles{0, 5}));
}

TEST_P(CooArithmetic, EqualsMatchesDenseEquality) {
  for_each_random_pair([](const CooTensor& a, const CooTensor& b) {
    EXPECT_EQ(a, a.coalesce());
    EXPECT_EQ(a + b - b, a);
    EXPECT_EQ(a == a + b, to_dense_doubles(a) == to_dense_doubles(a + b));
  });
  EXPECT_NE(make_coo(1, {0}, {1}, {2}), make_coo(1, {0}, {1}, {3}));
  EXPECT_NE(make_coo(1, {0}, {NAN}, {2}), make_coo(1, {0}, {NAN}, {2}));
  EXPECT_EQ(make_coo(1, {0}, {INFINITY}, {2}), make_coo(1, {1, 0}, {-0.0, INFINITY}, {2}));
}

TEST_P(CooArithmetic, RepeatedAddKeepsNnzWithinTheShape) {
  const CooTensor addend = make_coo(1, {2, 0}, {1, 1}, {5});
  CooTensor sum = addend;
  for (int iteration = 1; iteration < 100; ++iteration) EXPECT_LE((sum += addend).nnz(), 5);
  EXPECT_EQ(to_dense_doubles(sum), (Doubles{100, 0, 100, 0, 0}));
}

TEST_P(CooArithmetic, OperationsSucceedWhenShapeIsTooLargeToDensify) {
  Random random(2);
  const Shape shape{INT32_MAX, INT32_MAX};
  const CooTensor a = make_random_coo(random, shape, 2, 40'000).coalesce();
  const CooTensor b = (make_random_coo(random, shape, 2, 30'000) + a).coalesce();
  EXPECT_EQ((a + b).nnz(), b.nnz());
  EXPECT_EQ(a * b, a.pow(2));
  EXPECT_EQ(a.transpose(0, 1).norm(), a.norm());
}

TEST_P(CooArithmetic, PowAcceptsAnExponentBeyondTheValueRange) {
  const CooTensor integers =
      make_coo(1, {0, 1}, {0, 0}, {2}).with_values(make_tensor({0, -1}, {2}, DType::int32));
  EXPECT_EQ(to_dense_doubles(integers.pow(0x1p32)), (Doubles{0, 1}));
}

TEST_P(CooArithmetic, OperationsReportInvalidArguments) {
  const CooTensor valid = make_coo(1, {0}, {1}, {9});
  const CooTensor invalid = make_coo(1, {0, 9}, {1, 1}, {9});
  const CooTensor integers = valid.with_values(make_tensor({1}, {1}, DType::int32));
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { valid + invalid; }, [&] { invalid - valid; }, [&] { valid* invalid; },
           [&] { invalid.pow(2); }, [&] { invalid.norm(); }, [&] { invalid.to_dense(); },
           [&] { valid.equals(invalid); }}) {
    EXPECT_THAT(get_error_message(call), HasSubstr("index 9 at position 1"));
  }
  EXPECT_THAT(get_error_message([&] { valid + make_coo(1, {0}, {1}, {8}); }), HasSubstr("(8)"));
  EXPECT_THAT(get_error_message([&] { valid + integers; }), HasSubstr("int32"));
  EXPECT_THAT(get_error_message([&] { integers * 0.5; }), HasSubstr("0.5"));
  EXPECT_THAT(get_error_message([&] { integers / 2; }), HasSubstr("int32"));
  EXPECT_THAT(get_error_message([&] { integers.pow(-1); }), HasSubstr("negative"));
  EXPECT_THAT(get_error_message([&] { valid.pow(0); }), HasSubstr("dense"));
  EXPECT_THAT(get_error_message([&] { valid.norm(0); }), HasSubstr("above 0"));
  EXPECT_THAT(get_error_message([&] { valid.clip_values(-1); }), HasSubstr("-1"));
  EXPECT_THAT(get_error_message([&] { (valid * INFINITY).clip_norm(1); }), HasSubstr("inf"));
  EXPECT_THAT(get_error_message(
                  [&] { valid.with_values(valid.values().read_only()).multiply_in_place(2); }),
              HasSubstr("const"));
}

}  // namespace
}  // namespace gradshard
