#pragma once

#include <gmock/gmock.h>
#include <gradshard/gradshard.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <functional>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace gradshard {

using Ids = std::vector<std::int64_t>;
using Floats = std::vector<float>;
using testing::AllOf;
using testing::HasSubstr;

/// What connects the ranks of a ClusterTest.
enum class TestTransport : std::uint8_t {
  threads,  ///< The ranks are threads of the test process.
  mpi,      ///< The ranks are the first processes of the mpirun job.
  sockets,  ///< The ranks are threads, connected by a Rendezvous and TCP. Their steps overlap.
  service,  ///< The workers are threads that connect to in-process shards over TCP.
};

struct TestParameter {
  TestTransport transport;
  Device device;
};

void PrintTo(Device device, std::ostream* out);
void PrintTo(const Shape& shape, std::ostream* out);
void PrintTo(const TestParameter& parameter, std::ostream* out);

/// A test that runs once on each device of its instantiation. Without a GPU, the `/cuda` instance
/// skips, or fails if the environment variable GRADSHARD_REQUIRE_GPU is set.
class DeviceTest : public testing::TestWithParam<TestParameter> {
 protected:
  void SetUp() override;

  static Device get_device() { return GetParam().device.resolved(); }

  // These functions return copies on the test's device.
  static Tensor copy_to_device(const Tensor& tensor) { return tensor.to(get_device()); }
  static Tensor make_ids(const Ids& ids) { return copy_to_device(ids); }
  static Tensor make_matrix(const Floats& elements, std::int64_t column_count);
  static SelectedRows make_selected_rows(const Ids& ids, const Floats& values,
                                         std::int64_t row_count, std::int64_t dim = 1);
};

inline constexpr std::array kCpuOnly{Device::cpu()};
inline constexpr std::array kGpuOnly{Device::cuda()};
inline constexpr std::array kCpuAndGpu{Device::cpu(), Device::cuda()};

/// Returns one parameter per device, or none if `transport` is `mpi` and mpirun did not start this
/// process.
std::vector<TestParameter> make_test_parameters(TestTransport transport,
                                                std::span<const Device> devices);
/// Returns "cpu" or "cuda". Scripts select the GPU tests by this suffix.
std::string get_instance_name(const testing::TestParamInfo<TestParameter>& info);

#define INSTANTIATE_WITH_PREFIX(prefix, Suite, devices, transport)                               \
  INSTANTIATE_TEST_SUITE_P(                                                                      \
      prefix, Suite, testing::ValuesIn(make_test_parameters(TestTransport::transport, devices)), \
      get_instance_name)

/// Instantiates `Suite.Test/DEVICE`. A cluster in such a test uses the `threads` transport.
#define INSTANTIATE_ON_DEVICES(Suite, devices) INSTANTIATE_WITH_PREFIX(, Suite, devices, threads)

/// Returns the message of the `Exception` that `call` throws.
template <class Exception = InvalidArgument>
std::string get_error_message(const std::function<void()>& call) {
  try {
    call();
  } catch (const Exception& error) {
    return error.what();
  }
  ADD_FAILURE() << "no exception was thrown";
  return {};
}

Floats to_floats(const Tensor& tensor);
/// `tensor` must be int32 or int64.
Ids to_ids(const Tensor& tensor);
/// For bitwise comparison: 0 differs from -0, and a NaN equals itself.
std::vector<std::uint32_t> to_bits(const Floats& values);

/// Succeeds if the error of each value is at most `tolerance * (1 + |expected|)`.
testing::AssertionResult is_close(const Floats& actual, const std::vector<double>& expected,
                                  double tolerance = 1e-5);

/// Generates test data from a seed.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  /// Returns a uniformly distributed integer in [0, limit).
  std::int64_t draw_index(std::int64_t limit);
  /// Returns normally distributed values, so that the summation order affects the result.
  Floats draw_floats(std::int64_t count);
  Ids draw_uniform_ids(std::int64_t count, std::int64_t row_count);
  /// Returns ids in which a few rows, scattered over the table, are very frequent.
  Ids draw_skewed_ids(std::int64_t count, std::int64_t row_count);

 private:
  std::mt19937_64 engine_;
};

/// Sets an environment variable for the lifetime of this object.
class ScopedEnvironmentVariable {
 public:
  ScopedEnvironmentVariable(const char* name, const char* value);
  ScopedEnvironmentVariable(const ScopedEnvironmentVariable&) = delete;
  ScopedEnvironmentVariable& operator=(const ScopedEnvironmentVariable&) = delete;
  ~ScopedEnvironmentVariable();

 private:
  const char* name_;
};

}  // namespace gradshard
