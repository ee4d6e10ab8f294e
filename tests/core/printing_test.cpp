#include <cmath>
#include <sstream>

#include "tests/core/printed_by_pytorch.h"
#include "tests/support/sparse_fixture.h"

namespace gradshard {
namespace {

class Printing : public SparseTest {
 protected:
  static Tensor make_repeated_rows(const Doubles& row, const Shape& batch, DType dtype) {
    Doubles numbers;
    for (std::int64_t i = 0; i < batch.numel(); ++i)
      numbers.insert(numbers.end(), row.begin(), row.end());
    return make_tensor(numbers, batch.joined({std::ssize(row)}), dtype);
  }

  static Tensor make_sequence(const Shape& shape, DType dtype, double step = 1) {
    Doubles numbers(shape.numel());
    for (std::size_t i = 0; i < numbers.size(); ++i) numbers[i] = step * static_cast<double>(i);
    return make_tensor(numbers, shape, dtype);
  }

  /// On a GPU the text also names the device, which moves the line breaks after the elements.
  static void expect_text(std::string actual, std::string expected) {
    if (get_device().is_cuda()) {
      const std::string device_attribute = ",device='" + to_string(get_device()) + "'";
      const auto is_space = [](char c) { return c == ' ' || c == '\n'; };
      std::erase_if(actual, is_space);
      std::erase_if(expected, is_space);
      EXPECT_THAT(actual, HasSubstr(device_attribute));
      for (std::size_t offset = 0;
           (offset = actual.find(device_attribute, offset)) != std::string::npos;)
        actual.erase(offset, device_attribute.size());
    }
    EXPECT_EQ(actual, expected);
  }
};
INSTANTIATE_ON_DEVICES(Printing, kCpuAndGpu);

TEST_P(Printing, OutputMatchesPyTorchForCscBatchesAndTheirArrays) {
  std::ostringstream text("\n", std::ios::ate);
  for (const DType index_type : {DType::int32, DType::int64}) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const auto make_full_csc = [&](const Shape& batch) {
        return CompressedTensor(Layout::csc, make_repeated_rows({0, 2, 4}, batch, index_type),
                                make_repeated_rows({0, 1, 0, 1}, batch, index_type),
                                make_repeated_rows({1, 2, 3, 4}, batch, dtype),
                                batch.joined({2, 2}));
      };
      const CompressedTensor empty(Layout::csc, make_tensor({0}, {1}, index_type),
                                   make_tensor({}, {0}, index_type), make_tensor({}, {0}, dtype),
                                   {0, 0});
      for (const CompressedTensor& tensor :
           {make_full_csc({}), empty, make_full_csc({2}), make_full_csc({2, 3})}) {
        text << tensor << '\n'
             << tensor.compressed_indices() << '\n'
             << tensor.plain_indices() << '\n'
             << tensor.values() << '\n';
      }
    }
  }
  expect_text(text.str(), kPrintedCscCases);
}

TEST_P(Printing, OutputMatchesPyTorchForDenseCooAndCsr) {
  using enum DType;
  const std::vector<AnyTensor> tensors{
      make_tensor({3.5}, {}, float32),
      make_tensor({1, -NAN, -INFINITY, -0.0}, {4}, float32),
      make_tensor({0.00001, 1.5}, {2}, float32),
      make_tensor({1, 2000}, {2}),
      make_tensor({0, 0}, {2}, float32),
      make_ids({-7, 1LL << 40}),
      make_tensor({}, {2, 0}, int64),
      make_sequence({30}, float32, 0.25),
      make_sequence({1001}, int32),
      make_sequence({2, 7, 80}, float32),
      CooTensor(make_ids({0, 1, 1, 2, 0, 2}).reshape({2, 3}), copy_to_device(Floats{3, 4, 5.5})),
      SelectedRows(make_ids({1}), make_tensor({1, 2}, {1, 2}, int32), 4),
      CooTensor::zeros({5}, float32, get_device()),
      CooTensor(make_sequence({1, 1200}, int64), make_sequence({1200}, float64)),
      CompressedTensor::from_dense(make_matrix({0, 1, 2, 0}, 2), Layout::csr),
      CompressedTensor::from_dense(make_sequence({30, 40}, int64), Layout::csr)};
  std::ostringstream text("\n", std::ios::ate);
  for (const AnyTensor& tensor : tensors)
    std::visit([&](const auto& alternative) { text << alternative << '\n'; }, tensor);
  expect_text(text.str(), kPrintedOtherCases);
}

TEST_P(Printing, ToStringReadsOnlyThePrintedElements) {
  const Tensor large_view = make_tensor({1}, {1}).strided({1LL << 30, 1LL << 30}, {0, 0});
  EXPECT_THAT(to_string(large_view),
              testing::StartsWith("tensor([[1., 1., 1.,  ..., 1., 1., 1.],\n"));
}

}  // namespace
}  // namespace gradshard
