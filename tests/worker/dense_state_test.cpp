// A checkpoint's dense state, and loads whose tables differ from the checkpoint's.

#include <filesystem>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using testing::ElementsAre;

/// Returns several chunks' worth of bytes, in which no two chunks are equal.
std::string make_dense_state(std::uint64_t seed) {
  const Floats values = Random(seed).draw_floats(600'001);
  return {reinterpret_cast<const char*>(values.data()), sizeof(float) * values.size()};
}

class ClusterDenseState : public CheckpointTest {
 protected:
  static std::filesystem::path get_dense_state_path(const std::string& checkpoint) {
    return std::filesystem::path(get_shard_file_path(checkpoint, 0))
        .replace_filename("dense-state.bin");
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterDenseState, kCpuOnly, threads, mpi, service);

TEST_P(ClusterDenseState, LoadReturnsTheFirstWorkersStateOnAllWorkers) {
  const std::string state = make_dense_state(0);
  for (const RankCounts ranks : {RankCounts{1, 0}, RankCounts{2, 2}}) {
    run_cluster(ranks, [&](Cluster& cluster) {
      const std::string checkpoint = get_checkpoint_name("c");
      cluster.table(make_sgd_table_options(1));
      cluster.save(checkpoint, {.dense_state = cluster.rank() == 0 ? state : "ignored"});
      EXPECT_TRUE(cluster.load(checkpoint).dense_state == state);
      cluster.save(checkpoint);
      EXPECT_EQ(cluster.load(checkpoint).dense_state, "");
      cluster.save_next(get_checkpoint_name("s"), 1, {.dense_state = "x"});
      EXPECT_EQ(cluster.load_newest(get_checkpoint_name("s")).value().dense_state, "x");
    });
  }
}

TEST_P(ClusterDenseState, LoadReportsMissingAndSkippedTablesUnlessItIsStrict) {
  run_cluster({2, 1}, [&](Cluster& cluster) {
    const std::string checkpoint = get_checkpoint_name("c");
    const Table kept = cluster.table(make_sgd_table_options(1, 1, "kept"));
    const Table removed = cluster.table(make_sgd_table_options(1, 1, "removed"));
    cluster.step();
    cluster.save(checkpoint);
    const Table added = cluster.table(make_sgd_table_options(1, 1, "added"));
    for (const Table& table : {kept, removed, added}) table.assign_all(Floats{5});

    EXPECT_THAT(get_error_message([&] { cluster.load(checkpoint); }),
                HasSubstr("no table 'added'"));
    LoadOptions options{.tables = std::vector<std::string>{}, .weights_only = true};
    EXPECT_THAT(cluster.load(checkpoint, options).skipped_tables, ElementsAre("kept", "removed"));
    EXPECT_EQ(read_all_rows(kept), Floats{5});

    options = {.tables = std::vector<std::string>{"kept", "added"}, .strict = false};
    const Loaded loaded = cluster.load(checkpoint, options);
    EXPECT_THAT(loaded.missing_tables, ElementsAre("added"));
    EXPECT_THAT(loaded.skipped_tables, ElementsAre("removed"));
    EXPECT_EQ(read_all_rows(kept), Floats{0});
    EXPECT_EQ(kept.loaded_step(), 1);
    EXPECT_EQ(read_all_rows(removed), Floats{5});
    EXPECT_EQ(read_all_rows(added), Floats{5});
    EXPECT_EQ(added.loaded_step(), std::nullopt);
    EXPECT_THAT(cluster.load(checkpoint, {.strict = false}).missing_tables, ElementsAre("added"));
  });
}

using ClusterCorruptDenseState = ClusterDenseState;
INSTANTIATE_ON_DEVICES(ClusterCorruptDenseState, kCpuOnly);

TEST_P(ClusterCorruptDenseState, LoadThrowsBeforeChangingTablesAndLoadNewestFallsBack) {
  std::string newest;
  run_cluster({1, 0}, [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(1));
    for (const char* state : {"older", "newer"})
      newest = cluster.save_next(get_path("s"), 2, {.dense_state = state});
  });
  const std::string file = get_dense_state_path(newest);
  for (const auto& [bytes, message] :
       {std::pair{"NEWER", "checksum mismatch"}, std::pair{"new", "the file is truncated"}}) {
    write_file(file, bytes);
    run_cluster({2, 0}, [&](Cluster& cluster) {
      const Table table = cluster.table(make_sgd_table_options(1));
      table.assign_all(Floats{5});
      EXPECT_THAT(get_error_message<FileError>([&] { cluster.load(newest); }),
                  AllOf(HasSubstr(file), HasSubstr(message)));
      EXPECT_EQ(read_all_rows(table), Floats{5});
      EXPECT_EQ(cluster.load_newest(get_path("s")).value().dense_state, "older");
    });
    const CommandResult result = run_command(get_program_path("gradshard") + " verify " + newest);
    EXPECT_NE(result.status, 0);
    EXPECT_THAT(result.output, HasSubstr(message));
  }
}

using ServiceDenseState = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceDenseState, kCpuOnly);

TEST_P(ServiceDenseState, StateMayExceedTheRequestLimitAndIsNotLogged) {
  start_shards(1, "--max-request 64KiB");
  const std::string state = make_dense_state(1);
  run_workers({.workers = 2}, [&](Cluster& cluster) {
    cluster.save("c", {.dense_state = state});
    const LoadOptions options{.tables = std::vector<std::string>{}, .weights_only = true};
    EXPECT_TRUE(cluster.load("c", options).dense_state == state);
  });
  EXPECT_LT(RawClient(shards[0].get_address()).request_status().log_bytes, 100'000);
}

}  // namespace
}  // namespace gradshard
