#include "server/engine/shard_engine.h"

#include <numeric>

#include "tests/support/device_fixture.h"

namespace gradshard::detail {
namespace {

class ShardEngineCapacity : public testing::Test {
 protected:
  static constexpr std::int64_t kKeyBytes = 36;  // A key, and a row of dim 1.
  static constexpr std::int64_t kBudgetBytes = 10 * kKeyBytes;

  static TableOptions make_hashed_options(const std::string& name, Hashed hashed = {}) {
    return {.name = name, .dim = 1, .optimizer = Sgd{1}, .init = Zeros{}, .hashed = hashed};
  }

  /// A gradient of -1 for `key_count` keys from `first_key`, in each of `table_indices`.
  UpdateBatch make_batch(std::int64_t first_key, std::int64_t key_count,
                         const std::vector<int>& table_indices = {0}) {
    Ids keys(key_count);
    std::ranges::iota(keys, first_key);
    UpdateBatch batch{context.make_vector<TableUpdate>()};
    for (const int table_index : table_indices)
      batch.tables.push_back(
          {table_index, 1, Ids(keys), {Tensor(Floats(key_count, -1), {key_count, 1})}});
    return batch;
  }

  void apply_batch(UpdateBatch batch) {
    const PreparedBatch prepared = engine.prepare_batch(std::move(batch)).value();
    engine.apply_batches({&prepared, 1});
  }

  Floats read_weights(Ids keys) {
    Floats weights(keys.size());
    engine.pull_rows(0, keys, Tensor(weights, {std::ssize(keys), 1}));
    return weights;
  }

  Workspace workspace{1};
  Context& context = workspace.context();
  std::shared_ptr<MemoryBudget> budget = std::make_shared<MemoryBudget>(kBudgetBytes, "limit");
  ShardEngine engine{context, {.budget = budget}};
};

TEST_F(ShardEngineCapacity, PrepareCountsOtherPreparedBatchesUntilTheyAreDropped) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  {
    const auto first = engine.prepare_batch(make_batch(0, 6));
    ASSERT_TRUE(first);
    EXPECT_TRUE(engine.prepare_batch(make_batch(2, 8)));  // They share four keys.
    const auto rejected = engine.prepare_batch(make_batch(6, 5));
    ASSERT_FALSE(rejected);
    EXPECT_EQ(rejected.error().status, Status::out_of_memory);
    EXPECT_THAT(rejected.error().message, AllOf(HasSubstr("table 'a'"), HasSubstr("limit=360")));
    EXPECT_TRUE(engine.prepare_batch(make_batch(6, 5), &*first));
    EXPECT_EQ(read_weights({0, 6}), (Floats{0, 0}));
  }
  EXPECT_EQ(budget->get_available_bytes(), kBudgetBytes);
  EXPECT_TRUE(engine.prepare_batch(make_batch(6, 10)));
}

TEST_F(ShardEngineCapacity, ApplySumsBatchesAsOneStep) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  {
    const std::array batches{engine.prepare_batch(make_batch(0, 3)).value(),
                             engine.prepare_batch(make_batch(2, 2)).value()};
    engine.apply_batches(batches);
  }
  EXPECT_EQ(read_weights({0, 1, 2, 3, 4}), (Floats{1, 1, 2, 1, 0}));
  EXPECT_EQ(engine.get_table(0).get_optimizer().read_step_count(context), 1);
  EXPECT_EQ(budget->get_available_bytes(), kBudgetBytes - 4 * kKeyBytes);
}

TEST_F(ShardEngineCapacity, TablesOfOneBatchShareTheBudget) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  ASSERT_TRUE(engine.create_table(make_hashed_options("b")));
  EXPECT_FALSE(engine.prepare_batch(make_batch(0, 6, {0, 1})));
  apply_batch(make_batch(0, 5, {0, 1}));
  EXPECT_EQ(budget->get_available_bytes(), 0);
  apply_batch(make_batch(0, 5, {0, 1}));  // It adds no keys.
  EXPECT_EQ(read_weights({4}), Floats{2});
}

TEST_F(ShardEngineCapacity, UpperBoundOfOneTableDoesNotRejectAnother) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  ASSERT_TRUE(engine.create_table(make_hashed_options("b")));
  apply_batch(make_batch(0, 5));
  const auto without_new_keys = engine.prepare_batch(make_batch(0, 5));
  ASSERT_EQ(budget->get_available_bytes(), 0);
  EXPECT_TRUE(engine.prepare_batch(make_batch(0, 5, {1})));
}

TEST_F(ShardEngineCapacity, CreateTableCountsPreparedAndExpiredKeysExactly) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a", {.evict_after = 1})));
  apply_batch(make_batch(0, 2));
  apply_batch(make_batch(2, 4));  // The first two keys expire.
  const auto without_new_keys = engine.prepare_batch(make_batch(2, 4));
  ASSERT_EQ(budget->get_available_bytes(), 0);
  EXPECT_FALSE(engine.create_table({.name = "b", .rows = 6 * kKeyBytes / 4 + 1, .dim = 1}));
  EXPECT_TRUE(engine.create_table({.name = "b", .rows = 6 * kKeyBytes / 4, .dim = 1}));
}

TEST_F(ShardEngineCapacity, ExpiredKeysOfOneTableAreReclaimedForAnother) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a", {.evict_after = 2})));
  ASSERT_TRUE(engine.create_table(make_hashed_options("b")));
  apply_batch(make_batch(0, 10));
  for (int i = 0; i < 2; ++i) apply_batch(make_batch(8, 2));
  EXPECT_FALSE(engine.prepare_batch(make_batch(0, 9, {1})));
  apply_batch(make_batch(0, 8, {1}));
  EXPECT_EQ(engine.get_table(0).get_index().get_slot_count(), 2);
  EXPECT_EQ(read_weights({7, 8, 9}), (Floats{0, 3, 3}));
}

TEST_F(ShardEngineCapacity, BatchesOfOneStepAreOneOccurrenceAndSeparateStepsAreTwo) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a", {.admit_after = 2})));
  for (const bool is_separate : {false, true}) {
    std::array batches{make_batch(0, 11), make_batch(0, 11)};  // They fit only without rows.
    for (UpdateBatch& batch : batches) batch.is_separate_step = is_separate;
    const auto first = engine.prepare_batch(std::move(batches[0]));
    ASSERT_TRUE(first);
    EXPECT_EQ(engine.prepare_batch(std::move(batches[1])).has_value(), !is_separate);
  }
}

TEST_F(ShardEngineCapacity, ReservedKeysHoldTheirCapacityUntilAssignedOrReleased) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  const auto apply_as = [&](UpdateKind kind, UpdateBatch batch) {
    batch.kind = kind;
    apply_batch(std::move(batch));
  };
  apply_as(UpdateKind::reserve_keys, make_batch(0, 5));
  apply_as(UpdateKind::reserve_keys, make_batch(3, 5));
  EXPECT_FALSE(engine.prepare_batch(make_batch(20, 3)));
  apply_batch(make_batch(20, 2));
  apply_as(UpdateKind::assign, make_batch(0, 6));
  EXPECT_FALSE(engine.prepare_batch(make_batch(30, 1)));
  engine.get_capacity().release_keys(0);
  EXPECT_EQ(budget->get_available_bytes(), 2 * kKeyBytes);
  EXPECT_EQ(read_weights({5, 6}), (Floats{-1, 0}));
}

TEST_F(ShardEngineCapacity, RejectionNamesFullTableOnlyIfExpiryWouldLetTheStepFit) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  ASSERT_TRUE(engine.create_table(make_hashed_options("b", {.evict_after = 3})));
  apply_batch(make_batch(0, 5, {0, 1}));
  const auto get_full_table = [&](UpdateBatch batch) {
    return engine.prepare_batch(std::move(batch)).error().full_table_index;
  };
  EXPECT_EQ(get_full_table(make_batch(5, 1, {0})), -1);
  EXPECT_EQ(get_full_table(make_batch(5, 6, {1})), -1);
  UpdateBatch batch = make_batch(5, 2, {0, 1});
  batch.tables[1].rejected_step_count = 2;
  EXPECT_EQ(get_full_table(batch), 1);
  batch.tables[1].rejected_step_count = 3;
  apply_batch(batch);
  EXPECT_EQ(engine.get_byte_count(), 9 * kKeyBytes);
}

TEST_F(ShardEngineCapacity, PrepareBatchesAcceptsAllOrNone) {
  ASSERT_TRUE(engine.create_table(make_hashed_options("a")));
  std::array too_large{make_batch(0, 6), make_batch(6, 5)};
  EXPECT_FALSE(engine.prepare_batches(too_large));
  EXPECT_EQ(budget->get_available_bytes(), kBudgetBytes);
  std::array overlapping{make_batch(0, 8), make_batch(2, 8)};
  EXPECT_TRUE(engine.prepare_batches(overlapping));
}

TEST_F(ShardEngineCapacity, EnginesShareABudgetAndReturnItWhenDestroyed) {
  const TableOptions dense{.name = "dense", .rows = 50, .dim = 1};
  {
    ShardEngine other(context, {.budget = budget});
    ASSERT_TRUE(other.create_table(dense));
    EXPECT_EQ(engine.create_table(dense).error().message,
              "it requires 200 bytes per shard, but 160 of limit=360 are available");
    EXPECT_EQ(engine.get_table_count(), 0);
  }
  EXPECT_TRUE(engine.create_table(dense));
}

TEST_F(ShardEngineCapacity, UntouchedRowsAreChargedOnlyOnRequest) {
  const TableOptions zeros{.name = "zeros", .rows = 1000, .dim = 1, .init = Zeros{}};
  EXPECT_TRUE(engine.create_table(zeros));
  EXPECT_FALSE(
      ShardEngine(context, {.budget = budget, .charges_untouched_rows = true}).create_table(zeros));
}

}  // namespace
}  // namespace gradshard::detail
