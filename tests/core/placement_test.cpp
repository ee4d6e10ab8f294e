#include "core/embedding/placement.h"

#include <array>

#include "tests/support/device_fixture.h"

namespace gradshard::detail {
namespace {

TEST(Placement, GetShardBalancesConsecutiveAndStridedIds) {
  const Placement placement(4);
  for (const std::int64_t stride : {1, 4, 1024, 1'000'000}) {
    std::array<int, 4> counts{};
    for (std::int64_t i = 0; i < 1000; ++i) ++counts.at(placement.get_shard(i * stride));
    for (const int count : counts) EXPECT_NEAR(count, 250, 50) << "stride " << stride;
  }
}

TEST(Placement, ShardAndSlotIdentifyEachRowUpToTheLimits) {
  Random random(1);
  for (const int shard_count : {1, 2, 3, 7, 1000, Placement::kMaxShardCount - 1}) {
    const Placement placement(shard_count);
    Ids row_ids = random.draw_uniform_ids(2000, Placement::kMaxRowCount);
    row_ids.insert(row_ids.end(), {0, shard_count - 1, shard_count, Placement::kMaxRowCount - 1});
    for (const std::int64_t row : row_ids) {
      ASSERT_EQ(placement.get_slot(row), row / shard_count);
      ASSERT_EQ(placement.get_row_id(placement.get_shard(row), placement.get_slot(row)), row);
    }
  }
}

}  // namespace
}  // namespace gradshard::detail
