#include "server/storage/key_index.h"

#include <map>
#include <numeric>

#include "tests/support/device_fixture.h"

namespace gradshard::detail {
namespace {

TEST(ExpiryTree, ScansOnlyTheBlocksThatMayHaveExpiredKeys) {
  constexpr std::uint32_t kStart = UINT32_MAX - 5;  // The steps wrap around.
  ExpiryTree tree(100'000, kStart + 10);
  tree.add_step(99'999, kStart + 2);
  tree.add_step(17, kStart);
  tree.add_step(17, kStart + 9);
  tree.add_step(500, kStart + 8);
  const auto get_scanned_blocks = [&](std::uint32_t last_step) {
    Ids blocks;
    tree.scan_blocks(last_step, [&](std::int64_t block_index) {
      blocks.push_back(block_index);
      return kStart + 10;
    });
    return blocks;
  };
  EXPECT_EQ(get_scanned_blocks(kStart + 7), (Ids{17, 99'999}));
  EXPECT_EQ(get_scanned_blocks(kStart + 7), Ids{});
  EXPECT_EQ(get_scanned_blocks(kStart + 9), Ids{500});
}

/// An index, and a reference in which each key has its row's contents and its last update step.
class KeyIndexEviction : public testing::TestWithParam<std::int64_t> {
 protected:
  static constexpr std::int64_t kEvictAfter = 12;

  void run_step(const Ids& keys) {
    NewRows new_rows(context);
    index.record_step(context, keys, new_rows);
    for (std::size_t i = 0; i < new_rows.keys.size(); ++i)
      rows[new_rows.slots[i]] = new_rows.keys[i];
    ++step;
    for (const std::int64_t key : keys) last_steps[key] = step;
    erase_expired_keys();
  }

  void age_keys(std::int64_t step_count, const Ids& kept_keys) {
    index.evict_expired_keys();
    const IndexGrowth expiring = index.count_expiring_keys(
        step_count, [&](std::int64_t key) { return std::ranges::binary_search(kept_keys, key); });
    index.age_keys(step_count, kept_keys);
    step += step_count;
    for (const std::int64_t key : kept_keys) {
      if (last_steps.contains(key)) last_steps[key] += step_count;
    }
    EXPECT_EQ(expiring.key_count, erase_expired_keys());
  }

  std::int64_t erase_expired_keys() {
    return std::erase_if(last_steps,
                         [&](const auto& entry) { return step - entry.second >= kEvictAfter; });
  }

  void expect_reference_keys(const Ids& all_keys) {
    EXPECT_EQ(index.get_key_count(), last_steps.size());
    EXPECT_EQ(index.get_row_count(), last_steps.size());
    const SlotSpan slots = index.find_slots(context, all_keys);
    for (const std::int64_t key : all_keys) {
      ASSERT_EQ(slots.values[key] != kNoRow, last_steps.contains(key)) << key;
      if (slots.values[key] != kNoRow) ASSERT_EQ(rows[slots.values[key]], key);
    }
  }

  Workspace workspace{1};
  Context& context = workspace.context();
  KeyIndex index{{.evict_after = kEvictAfter}, {}};
  std::int64_t step = 0;
  std::map<std::int64_t, std::int64_t> last_steps;
  std::map<std::int64_t, std::int64_t> rows;  // Each slot's key.
};
INSTANTIATE_TEST_SUITE_P(KeyCounts, KeyIndexEviction, testing::Values(80, 1500));

TEST_P(KeyIndexEviction, AgingAndCompactionMatchReference) {
  Ids all_keys(GetParam());
  std::ranges::iota(all_keys, 0);
  Random random(1);
  index.clear_keys(UINT32_MAX - 200);  // The steps wrap around.
  for (int i = 0; i < 400; ++i) {
    Ids keys = random.draw_uniform_ids(random.draw_index(GetParam() / 6), GetParam());
    std::ranges::sort(keys);
    keys.erase(std::ranges::unique(keys).begin(), keys.end());
    if (i % 17 == 0) age_keys(1 + random.draw_index(kEvictAfter), keys);
    run_step(keys);
    if (i % 5 == 0) continue;
    index.evict_expired_keys();
    if (i % 61 == 0) {
      index.compact_slots(
          [&](std::int64_t source, std::int64_t target) { rows[target] = rows[source]; });
      EXPECT_EQ(index.get_slot_count(), last_steps.size());
    }
    ASSERT_NO_FATAL_FAILURE(expect_reference_keys(all_keys)) << "step " << i;
  }
}

}  // namespace
}  // namespace gradshard::detail
