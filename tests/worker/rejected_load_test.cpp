// A load that is rejected changes no table, and creates none.

#include <numeric>

#include "server/checkpoint/manifest.h"
#include "server/storage/memory_budget.h"
#include "tests/support/checkpoint_fixture.h"

namespace gradshard {
namespace {

class ClusterRejectedLoad : public CheckpointTest {
 protected:
  static TableOptions make_hashed_options(std::optional<std::int64_t> memory_limit = {}) {
    return {.name = "keys",
            .dim = 1,
            .optimizer = Sgd{.lr = 1},
            .init = Zeros{},
            .hashed = Hashed{.memory_limit = memory_limit}};
  }
  static void assign_keys(const Table& table, std::int64_t first_key, int count) {
    Ids keys(count);
    std::ranges::iota(keys, first_key);
    table.assign(keys, Floats(count, 1));
  }

  /// Saves the tables "new", "items" and "keys" from two shards, after one step.
  void save_tables(float last_weight = 4) {
    run_cluster({1, 2}, [&](Cluster& cluster) {
      cluster.table(make_sgd_table_options(1000, 1, "new"));
      cluster.table(make_sgd_table_options(2)).assign_all(Floats{3, last_weight});
      assign_keys(cluster.table(make_hashed_options()), 0, 3000);
      cluster.step();
      cluster.save(get_path("c"));
    });
  }

  /// Loads into live tables in rounds and in a session, with and without resharding.
  template <class Exception>
  void expect_rejection(const TableOptions& dense_options, const TableOptions& hashed_options,
                        bool weights_only, const std::string& expected_message) {
    const auto load = [&](Cluster& cluster) {
      const Table dense = cluster.table(dense_options);
      const Table hashed = cluster.table(hashed_options);
      dense.assign_all(Floats{7, 8});
      assign_keys(hashed, -1, 1);
      EXPECT_THAT(get_error_message<Exception>(
                      [&] { cluster.load(get_path("c"), {.weights_only = weights_only}); }),
                  HasSubstr(expected_message));
      EXPECT_THROW(cluster.find_table("new"), InvalidArgument);
      EXPECT_EQ(to_floats(dense.lookup(make_ids({0, 1})).values().to(DType::float32)),
                (Floats{7, 8}));
      EXPECT_EQ(read_rows(hashed, {-1, 0, 2999}), (Floats{1, 0, 0}));
      EXPECT_EQ(cluster.step().step, 1);
      cluster.barrier();  // Without `sync`, another worker may still be loading.
      EXPECT_EQ(read_all_rows(cluster.table(make_sgd_table_options(1, 1, "new"))), Floats{0});
    };
    for (const RankCounts ranks : {RankCounts{1, 0}, {2, 0}, {2, 3}}) run_cluster(ranks, load);
    for (const RankCounts ranks : {RankCounts{2, 1}, {1, 2}, {2, 3}})
      run_cluster(ranks, load, {.consistency = Consistency::async});
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterRejectedLoad, kCpuAndGpu, threads, mpi);

TEST_P(ClusterRejectedLoad, CorruptRowsOfAnyTableChangeNothing) {
  // The file has 500 rows of "new", then one of "items", then rows of "keys" with 20 bytes each.
  for (const std::string name : {"new", "items", "keys"}) {
    save_tables();
    run_once([&] {
      const auto manifest = detail::Manifest::read(get_path("c"));
      const std::int64_t key_bytes = 20 * manifest.tables[2].key_counts[1];
      const std::int64_t offset = name == "keys" ? 0 : key_bytes + (name == "new" ? 4 : 0);
      std::string bytes = read_file(manifest.get_shard_path(1));
      bytes[bytes.size() - 1 - offset] ^= 4;
      write_file(manifest.get_shard_path(1), bytes);
    });
    expect_rejection<FileError>(make_sgd_table_options(2), make_hashed_options(), false,
                                "checksum mismatch in table '" + name + "'");
  }
}

TEST_P(ClusterRejectedLoad, KeysOverMemoryLimitChangeNothing) {
  save_tables();
  for (const bool weights_only : {false, true})
    expect_rejection<OutOfMemory>(make_sgd_table_options(2), make_hashed_options(20'000),
                                  weights_only, "memory_limit is 20000");
}

TEST_P(ClusterRejectedLoad, WeightThatOverflowsHalfPrecisionChangesNothing) {
  save_tables(-3.4e38F);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    TableOptions options = make_sgd_table_options(2);
    options.dtype = dtype;
    expect_rejection<InvalidArgument>(options, make_hashed_options(), true,
                                      "id 1, column 0 is outside the range of " + to_string(dtype));
  }
}

// Shards in threads share one budget, and no shard exceeds it alone.
TEST_P(ClusterRejectedLoad, KeysOverMemoryBudgetChangeNothing) {
  if (is_on_mpi()) GTEST_SKIP() << "each rank has a budget of its own";
  save_tables();
  detail::MemoryReservation unavailable(detail::get_process_budget());
  unavailable.add_bytes(unavailable.get_budget().get_available_bytes() - 80'000);
  for (const RankCounts ranks : {RankCounts{1, 0}, {2, 0}, {1, 3}}) {
    run_cluster(ranks, [&](Cluster& cluster) {
      const Table hashed = cluster.table(make_hashed_options());
      assign_keys(hashed, -1, 1);
      EXPECT_THAT(get_error_message<OutOfMemory>([&] { cluster.load(get_path("c")); }),
                  HasSubstr("table 'keys' does not fit"));
      EXPECT_EQ(read_rows(hashed, {-1, 0}), (Floats{1, 0}));
      EXPECT_THROW(cluster.find_table("items"), InvalidArgument);
    });
  }
}

TEST_P(ClusterRejectedLoad, TableThatOneShardRejectsIsRemovedFromAll) {
  if (is_on_mpi()) GTEST_SKIP() << "each rank has a budget of its own";
  detail::MemoryReservation unavailable(detail::get_process_budget());
  unavailable.add_bytes(unavailable.get_budget().get_available_bytes() - 6000);
  run_cluster({1, 2}, [&](Cluster& cluster) {
    EXPECT_THROW(cluster.table({.name = "items", .rows = 2000, .dim = 1}), OutOfMemory);
    EXPECT_EQ(unavailable.get_budget().get_available_bytes(), 6000);
  });
}

TEST_P(ClusterRejectedLoad, LoadOfWeightsCountsOnlyNewKeys) {
  save_tables();
  run_once([&] {
    Cluster cluster = Cluster::local();
    const Table hashed = cluster.table(make_hashed_options(120'000));
    assign_keys(hashed, 0, 3000);
    cluster.load(get_path("c"), {.weights_only = true});
    EXPECT_EQ(read_all_rows(cluster.find_table("items")), (Floats{3, 4}));
  });
}

TEST_P(ClusterRejectedLoad, TableThatWasSavedOverItsLimitLoadsWithSameOptions) {
  save_tables();
  run_once([&] {
    auto manifest = detail::Manifest::read(get_path("c"));
    manifest.tables[2].options = make_hashed_options(50'000);
    write_file(manifest.get_path(), manifest.serialize_json());
    EXPECT_THROW(Cluster::local().load(get_path("c")), OutOfMemory);  // One shard has all keys.
  });
  for (const Consistency consistency : {Consistency::sync, Consistency::async}) {
    const auto load_repeatedly = [&](Cluster& cluster) {
      for (const bool weights_only : {false, false, true}) {
        cluster.load(get_path("c"), {.weights_only = weights_only});
        EXPECT_EQ(read_rows(cluster.find_table("keys"), {0, 2999}), (Floats{1, 1}));
      }
    };
    run_cluster({1, 2}, load_repeatedly, {.consistency = consistency});
  }
}

}  // namespace
}  // namespace gradshard
