#include "tests/support/device_fixture.h"

#include <gradshard/mpi.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>

#include "core/embedding/initial_values.h"

namespace gradshard {

void PrintTo(Device device, std::ostream* out) { *out << to_string(device); }
void PrintTo(const Shape& shape, std::ostream* out) { *out << to_string(shape); }
void PrintTo(const TestParameter& parameter, std::ostream* out) { PrintTo(parameter.device, out); }

std::vector<TestParameter> make_test_parameters(TestTransport transport,
                                                std::span<const Device> devices) {
  if (transport == TestTransport::mpi && !MpiEnvironment::has_launcher()) return {};
  std::vector<TestParameter> parameters;
  for (const Device device : devices) parameters.push_back({transport, device});
  return parameters;
}

std::string get_instance_name(const testing::TestParamInfo<TestParameter>& info) {
  return to_string(info.param.device);
}

void DeviceTest::SetUp() {
  if (GetParam().device.is_cpu() || cuda_device_count() > 0) return;
  ASSERT_EQ(std::getenv("GRADSHARD_REQUIRE_GPU"), nullptr) << "no GPU is available";
  GTEST_SKIP() << "no GPU is available";
}

Tensor DeviceTest::make_matrix(const Floats& elements, std::int64_t column_count) {
  return copy_to_device(elements).reshape({std::ssize(elements) / column_count, column_count});
}

SelectedRows DeviceTest::make_selected_rows(const Ids& ids, const Floats& values,
                                            std::int64_t row_count, std::int64_t dim) {
  return {make_ids(ids), make_matrix(values, dim), row_count};
}

Floats to_floats(const Tensor& tensor) { return tensor.to_vector<float>(); }

Ids to_ids(const Tensor& tensor) {
  if (tensor.dtype() == DType::int64) return tensor.to_vector<std::int64_t>();
  const auto int32_ids = tensor.to_vector<std::int32_t>();
  return {int32_ids.begin(), int32_ids.end()};
}

std::vector<std::uint32_t> to_bits(const Floats& values) {
  std::vector<std::uint32_t> bits(values.size());
  std::ranges::transform(values, bits.begin(), std::bit_cast<std::uint32_t, float>);
  return bits;
}

testing::AssertionResult is_close(const Floats& actual, const std::vector<double>& expected,
                                  double tolerance) {
  if (actual.size() != expected.size()) {
    return testing::AssertionFailure()
           << "expected " << expected.size() << " values, got " << actual.size();
  }
  for (std::size_t i = 0; i < actual.size(); ++i) {
    if (std::abs(actual[i] - expected[i]) <= tolerance * (1 + std::abs(expected[i]))) continue;
    return testing::AssertionFailure()
           << "value " << i << ": expected " << expected[i] << ", got " << actual[i];
  }
  return testing::AssertionSuccess();
}

// The standard specifies the sequence of the engine, but not that of any distribution. The expected
// weights in tests/fixtures depend on `draw_index` and `draw_floats`, so their sequences must never
// change.
std::int64_t Random::draw_index(std::int64_t limit) {
  return static_cast<std::int64_t>(static_cast<__uint128_t>(engine_()) * limit >> 64);
}

Floats Random::draw_floats(std::int64_t count) {
  Floats values(count);
  for (float& value : values) value = detail::sample_standard_normal(engine_());
  return values;
}

Ids Random::draw_uniform_ids(std::int64_t count, std::int64_t row_count) {
  Ids ids(count);
  for (std::int64_t& id : ids) id = draw_index(row_count);
  return ids;
}

Ids Random::draw_skewed_ids(std::int64_t count, std::int64_t row_count) {
  constexpr std::uint64_t kHashMultiplier = 2'654'435'761;
  Ids ids(count);
  for (std::int64_t& id : ids) {
    const double exponent = static_cast<double>(engine_() >> 11) * 0x1p-53;  // In [0, 1).
    const auto rank = static_cast<std::uint64_t>(std::pow(row_count, exponent));
    id = static_cast<std::int64_t>(rank * kHashMultiplier % row_count);
  }
  return ids;
}

ScopedEnvironmentVariable::ScopedEnvironmentVariable(const char* name, const char* value)
    : name_(name) {
  setenv(name, value, 1);
}

ScopedEnvironmentVariable::~ScopedEnvironmentVariable() { unsetenv(name_); }

}  // namespace gradshard
