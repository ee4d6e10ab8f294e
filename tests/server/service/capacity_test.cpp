// What a shard has accepted, it can apply, save, replay and load again.

#include <numeric>

#include "tests/support/service_fixture.h"

namespace gradshard::detail {
namespace {

class ServiceCapacity : public ServiceTest {
 protected:
  static TableOptions make_hashed_options(const Hashed& hashed, std::int64_t dim = 1) {
    return {.name = "keys", .dim = dim, .optimizer = Sgd{1}, .init = Zeros{}, .hashed = hashed};
  }

  static Ids make_keys(std::int64_t first, std::int64_t count) {
    Ids keys(count);
    std::ranges::iota(keys, first);
    return keys;
  }

  /// Adds 1 to the keys' rows. Returns false, and discards the gradients, if the table is full.
  static bool try_step(Cluster& cluster, const Table& table, const Ids& keys) {
    try {
      cluster.step(table.lookup(keys), Floats(keys.size() * table.dim(), -1));
      return true;
    } catch (const OutOfMemory&) {
      cluster.discard_pushes();
      return false;
    }
  }

  void restart_all_shards() {
    for (ShardProcess& shard : shards) shard.restart();
  }

  /// Replaces worker 0, and sends the first round of an assign of 4 rows to table 0.
  void send_first_assign_round(Operation operation, std::int64_t transaction_id) {
    constexpr std::int64_t kRowCount = 4;
    RawClient client(shards[0].get_address());
    client.join_as_worker(0);
    Request round = make_row_request(
        operation, {0}, Floats(operation == Operation::assign ? 1 : 0, 9), transaction_id);
    round.header.flags = {.is_auto_commit = true, .has_more_rows = true};
    round.payload = encode_table_parameters({&kRowCount, 1});
    ASSERT_EQ(client.send_request(round).payload, "");
  }
};
INSTANTIATE_ON_DEVICES(ServiceCapacity, kCpuOnly);

TEST_P(ServiceCapacity, ReplayAgesKeysAsTheRejectedStepsDid) {
  start_shards(2, "--table-memory 3600");  // For 100 keys each.
  Cluster cluster = connect_to_service({.job = "a"});
  const Table table = cluster.table(make_hashed_options({.evict_after = 20}));
  std::vector<bool> results(60);
  for (int i = 0; i < 60; ++i) results[i] = try_step(cluster, table, make_keys(30L * i, 30));
  EXPECT_THAT(std::vector(results.begin() + 40, results.end()),
              AllOf(testing::Contains(true), testing::Contains(false)));
  const Floats weights = read_rows(table, make_keys(0, 1800));
  restart_all_shards();
  EXPECT_EQ(read_rows(table, make_keys(0, 1800)), weights);
  cluster.save("c");
  cluster.load("c");
  EXPECT_EQ(read_rows(table, make_keys(0, 1800)), weights);
}

TEST_P(ServiceCapacity, FullTableRecoversIfItsWorkerRestartsAfterEachRejection) {
  start_shards(2, "--table-memory 3600");
  std::int64_t step_count = 0;
  for (int i = 0; i < 30; ++i) {
    Cluster cluster = connect_to_service({.job = "a"});
    const Table table = cluster.table(make_hashed_options({.evict_after = 20}));
    while (try_step(cluster, table, make_keys(30 * cluster.steps(), 30)) && cluster.steps() < 10)
      continue;
    step_count = cluster.steps();
  }
  EXPECT_GE(step_count, 10);
}

TEST_P(ServiceCapacity, LoadForgetsRejectedSteps) {
  start_shards(1, "--table-memory 3600");
  Cluster cluster = connect_to_service({.job = "a"});
  const Table table = cluster.table(make_hashed_options({.evict_after = 20}));
  ASSERT_TRUE(try_step(cluster, table, make_keys(0, 10)));
  for (int i = 0; i < 10; ++i) ASSERT_TRUE(try_step(cluster, table, make_keys(10, 10)));
  cluster.save("c");
  for (int i = 0; i < 15; ++i) ASSERT_FALSE(try_step(cluster, table, make_keys(100, 100)));
  cluster.load("c");
  EXPECT_THAT(RawClient(shards[0].get_address()).request_status().rejected_step_counts,
              testing::IsEmpty());
  ASSERT_TRUE(try_step(cluster, table, {10}));
  EXPECT_EQ(read_rows(table, make_keys(0, 10)), Floats(10, 1));
}

TEST_P(ServiceCapacity, AssignOfAllWorkersThatExceedsDiskChangesNoRow) {
  constexpr std::int64_t kRowsPerWorker = 2000;  // 24,000 bytes.
  start_shards(1, "--max-request 16KiB");
  shards[0].restart("prlimit --fsize=50000: ");
  run_workers({.workers = 2, .job = "a"}, [&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2 * kRowsPerWorker));
    const Ids ids = make_keys(cluster.rank() * kRowsPerWorker, kRowsPerWorker);
    EXPECT_THROW(table.assign(ids, Floats(kRowsPerWorker, 1)), FileError);
    EXPECT_EQ(read_rows(table, {0, kRowsPerWorker}), (Floats{0, 0}));
  });
}

TEST_P(ServiceCapacity, LoadNewestOnFullDiskDoesNotCountCheckpointsAsCorrupt) {
  start_shards(1);
  Cluster cluster = connect_to_service({.job = "a"});
  cluster.table(make_sgd_table_options(1));
  const std::filesystem::path first = cluster.save_next("run", 2);
  shards[0].restart(fmt::format(
      "prlimit --fsize={}: ", std::filesystem::file_size(shards[0].get_data_directory() + "/log")));
  EXPECT_THROW(for (int i = 0; i < 100'000; ++i) cluster.step(), FileError);
  EXPECT_THROW(cluster.load_newest("run"), DataDirectoryError);
  shards[0].restart();
  cluster.save_next("run", 2);
  EXPECT_EQ(cluster.load(first).step, 0);
}

TEST_P(ServiceCapacity, ReplayCreatesTableInTheMemoryOfExpiredKeys) {
  start_shards(1, "--table-memory 3600");
  Cluster cluster = connect_to_service({.job = "a"});
  const Table table = cluster.table(make_hashed_options({.evict_after = 2}));
  for (const int key_count : {100, 1, 1})
    ASSERT_TRUE(try_step(cluster, table, make_keys(0, key_count)));
  cluster.save("c");
  const Table dense = cluster.table(make_sgd_table_options(800));
  add_to_row(cluster, dense, 799, 5);
  restart_all_shards();
  EXPECT_EQ(read_rows(dense, {799}), Floats{5});
  EXPECT_EQ(read_rows(table, {0, 1}), (Floats{3, 0}));
}

TEST_P(ServiceCapacity, WaitingStepsOfBoundedJobEachCountAsAnOccurrence) {
  start_shards(1);
  std::vector<Cluster> clusters;
  std::vector<Table> tables;
  for (int i = 0; i < 3; ++i) {
    clusters.push_back(connect_to_service({.worker = i,
                                           .workers = 3,
                                           .job = "a",
                                           .consistency = Consistency::bounded,
                                           .staleness = 1}));
    tables.push_back(
        clusters[i].table(make_hashed_options({.admit_after = 2, .memory_limit = 3200})));
  }
  const Ids keys = make_keys(0, 100);
  clusters[0].step();
  clusters[1].step();
  auto waiting_step = clusters[0].step_async(tables[0].lookup(keys), Floats(100, -1));
  wait_until([&] {
    return RawClient(shards[0].get_address()).request_status().last_prepared_transaction_ids[0] ==
           2;
  });
  EXPECT_FALSE(try_step(clusters[1], tables[1], keys));
  clusters[2].step();
  waiting_step.wait();
}

TEST_P(ServiceCapacity, AssignInterruptedByWorkerFailureBlocksTableUntilRepeated) {
  start_shards(1);
  {
    Cluster cluster = connect_to_service({.job = "a"});
    add_to_row(cluster, cluster.table(make_sgd_table_options(4)), 3, 1);
  }
  send_first_assign_round(Operation::assign, 2);
  restart_all_shards();
  Cluster cluster = connect_to_service({.job = "a"});
  const Table table = cluster.find_table("items");
  EXPECT_FALSE(table.was_found_trained());
  table.assign(Ids{1}, Floats{2});  // It does not cover the interrupted assign.
  const auto has_error = HasSubstr("table 'items' is partially assigned");
  EXPECT_THAT(get_error_message([&] { read_all_rows(table); }), has_error);
  EXPECT_THAT(get_error_message([&] { cluster.save("c"); }), has_error);
  const auto status =
      run_command(get_program_path("gradshard") + " status " + shards[0].get_address());
  EXPECT_EQ(status.status, 1);
  EXPECT_THAT(status.output, has_error);
  table.push(make_selected_rows({0}, {1}, 4));
  EXPECT_THAT(get_error_message([&] { cluster.step(); }), has_error);
  table.assign_all(Floats{1, 2, 3, 4});
  EXPECT_EQ(read_all_rows(table), (Floats{1, 2, 3, 4}));
}

TEST_P(ServiceCapacity, RejoinReleasesKeysThatFailedWorkerReserved) {
  start_shards(1);
  connect_to_service({.job = "a"}).table(make_hashed_options({.memory_limit = 36}));
  send_first_assign_round(Operation::reserve_keys, 1);
  Cluster cluster = connect_to_service({.job = "a"});
  EXPECT_TRUE(try_step(cluster, cluster.find_table("keys"), {7}));
}

TEST_P(ServiceCapacity, TableFillsItsLimitInASmallAddressSpaceAndRecovers) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer reserves terabytes of address space";
#endif
  constexpr std::int64_t kDim = 1 << 14;
  constexpr std::int64_t kKeysPerStep = 100;
  constexpr std::int64_t kStepCount = 15;  // They take 300 MB with Adam's state.
  const std::string prefix = "env MALLOC_ARENA_MAX=1 prlimit --as=500000000 ";
  start_shards(1, "--no-sync --table-memory 300MB");
  shards[0].restart(prefix);
  Cluster cluster = connect_to_service({.job = "a"});
  TableOptions options = make_hashed_options({}, kDim);
  options.optimizer = Adam{};
  const Table table = cluster.table(options);
  for (int i = 0; i <= kStepCount; ++i)
    EXPECT_EQ(try_step(cluster, table, make_keys(i * kKeysPerStep, kKeysPerStep)), i < kStepCount)
        << i;
  const Ids last_key{kStepCount * kKeysPerStep - 1};
  const Floats weights = read_rows(table, last_key);
  shards[0].restart(prefix);
  EXPECT_TRUE(read_rows(table, last_key) == weights);
}

}  // namespace
}  // namespace gradshard::detail
