#include "tests/support/device_fixture.h"

namespace gradshard {
namespace {

using TensorTest = DeviceTest;
INSTANTIATE_ON_DEVICES(TensorTest, kCpuAndGpu);

TEST(TensorView, ConstructorBorrowsAnLvalueAndOwnsAnRvalue) {
  Floats named{1, 2};
  const Tensor borrowed(named);
  named[0] = 5;
  EXPECT_EQ(to_floats(borrowed), (Floats{5, 2}));
  const Tensor owner(Floats{3, 4, 5, 6}, {2, 2});
  EXPECT_EQ(to_floats(owner[1]), (Floats{5, 6}));
}

TEST(TensorView, AccessThrowsWhenMemoryIsConstOrDtypeDiffers) {
  const Floats constant{1};
  EXPECT_THAT(get_error_message([&] { Tensor(constant).mutable_raw(); }), HasSubstr("const"));
  EXPECT_THAT(get_error_message([&] { Tensor(constant).data<double>(); }), HasSubstr("float32"));
}

TEST(TensorView, ViewsThrowWhenOutOfBounds) {
  const Tensor tensor = Tensor::zeros({2, 3}, DType::float32);
  EXPECT_THROW(tensor.slice(1, 3), InvalidArgument);
  EXPECT_THROW(tensor[2], InvalidArgument);
  EXPECT_THROW(tensor.reshape({4, 2}), InvalidArgument);
  EXPECT_THROW(tensor.strided({4}, {2}), InvalidArgument);
  EXPECT_THROW(tensor.strided({2}, {-1}), InvalidArgument);
  EXPECT_THROW(tensor.transpose(0, 1).reshape({6}), InvalidArgument);
  EXPECT_THROW(Tensor(static_cast<float*>(nullptr), {1}), InvalidArgument);
}

TEST(TensorView, ConstructionRejectsInvalidShapes) {
  EXPECT_THAT(get_error_message([] { Tensor::empty({-1}, DType::float32); }),
              HasSubstr("negative"));
  EXPECT_THAT(get_error_message([] { Tensor::empty({1LL << 32, 1LL << 32}, DType::byte); }),
              HasSubstr("2^63"));
  EXPECT_THAT(get_error_message([] { Shape(Ids(17, 1)); }), HasSubstr("at most 16"));
}

TEST(Devices, AllocationThrowsWhenGpuDoesNotExist) {
  const Device missing_gpu = Device::cuda(cuda_device_count());
  EXPECT_THROW(Tensor::zeros({1}, DType::float32, missing_gpu), DeviceError);
  EXPECT_THROW(Cluster::local().table({.name = "t", .rows = 1, .dim = 1, .device = missing_gpu}),
               DeviceError);
}

TEST_P(TensorTest, CopyConvertsBetweenLayoutsAndDevices) {
  const Tensor source = make_matrix({1, 2, 3, 4, 5, 6}, 3);
  EXPECT_EQ(to_floats(source.transpose(0, 1)), (Floats{1, 4, 2, 5, 3, 6}));
  EXPECT_EQ(to_floats(source.strided({2, 2}, {0, 2})), (Floats{1, 3, 1, 3}));

  const Tensor target = Tensor::zeros({3, 2}, DType::float32, get_device());
  target.transpose(0, 1).copy_from(source.to(Device::cpu()));
  EXPECT_EQ(to_floats(target), (Floats{1, 4, 2, 5, 3, 6}));
  EXPECT_THROW(target.copy_from(source), InvalidArgument);
  EXPECT_THROW(target.strided({2, 3}, {0, 1}).copy_from(source), InvalidArgument);
}

TEST_P(TensorTest, AllocationReportsTheByteCountWhenOutOfMemory) {
  const std::string message =
      get_error_message<OutOfMemory>([] { Tensor::empty({1LL << 50}, DType::byte, get_device()); });
  EXPECT_THAT(message, HasSubstr("1125899906842624 bytes"));
  if (get_device().is_cuda()) EXPECT_THAT(message, HasSubstr("are free"));
  EXPECT_EQ(to_floats(copy_to_device(Floats{1})), Floats{1});
}

}  // namespace
}  // namespace gradshard
