#include <fstream>

#include "tests/compatibility/scenarios.h"
#include "tests/support/service_fixture.h"

namespace gradshard::compatibility {
namespace {

std::vector<std::string> read_expected_digests(const Scenario& scenario) {
  std::ifstream file(GRADSHARD_FIXTURES "/weight-digests.txt");
  std::vector<std::string> lines;
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(scenario.name + " ")) lines.push_back(line);
  }
  return lines;
}

class WeightDigests : public testing::TestWithParam<Scenario> {};

INSTANTIATE_TEST_SUITE_P(, WeightDigests, testing::ValuesIn(get_scenarios()),
                         [](const auto& info) { return info.param.name; });

TEST_P(WeightDigests, TrainingIsBitwiseIdenticalToRelease) {
  const TemporaryDirectory checkpoint_directory;
  std::deque<ShardProcess> shards;
  const auto start_service = [&](int shard_count) {
    shards.clear();
    std::vector<std::string> addresses;
    for (int shard = 0; shard < shard_count; ++shard) {
      shards.emplace_back(fmt::format("--shard {}/{} --threads 1 --no-sync --checkpoints {}", shard,
                                      shard_count, checkpoint_directory / "service"));
      addresses.push_back(shards.back().get_address());
    }
    return addresses;
  };
  const auto actual = run_scenario(GetParam(), checkpoint_directory / "", start_service);
  const auto expected = read_expected_digests(GetParam());
  ASSERT_EQ(actual.size(), expected.size());
  for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_EQ(actual[i], expected[i]);
}

}  // namespace
}  // namespace gradshard::compatibility
