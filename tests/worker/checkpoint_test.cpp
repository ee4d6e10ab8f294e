#include "tests/support/checkpoint_fixture.h"

#include <numeric>

namespace gradshard {
namespace {

using testing::ElementsAre;
using testing::StartsWith;

using ClusterCheckpoint = CheckpointTest;
INSTANTIATE_ON_TRANSPORTS(ClusterCheckpoint, kCpuAndGpu, threads, mpi);
INSTANTIATE_ON_SOCKETS(ClusterCheckpoint);

TEST_P(ClusterCheckpoint, LoadResumesBitwiseIdenticallyOnAnyShardCount) {
  const auto expect_resumed_bits = [&](const RankCounts& save_ranks, const RankCounts& load_ranks) {
    Bits expected_bits;
    run_cluster(save_ranks, [&](Cluster& cluster) {
      const auto tables = make_tables(cluster);
      run_training_steps(cluster, tables, 0, 4);
      cluster.save(get_path("c"));
      run_training_steps(cluster, tables, 4, 8);
      const Bits bits = read_weight_bits(tables);
      if (cluster.rank() == 0) expected_bits = bits;
    });
    run_cluster(load_ranks, [&](Cluster& cluster) {
      const auto tables = make_tables(cluster);
      EXPECT_EQ(cluster.load(get_path("c")).step, 4);
      run_training_steps(cluster, tables, 4, 8);
      const Bits bits = read_weight_bits(tables);
      if (cluster.rank() == 0) EXPECT_EQ(bits, expected_bits);
    });
  };
  for (const int server_count : {2, 3, 1, 0}) expect_resumed_bits({2, 2}, {2, server_count});
  expect_resumed_bits({1, 0}, {1, 0});
  expect_resumed_bits({1, 0}, {1, 4});
  expect_resumed_bits({3, 1}, {3, 0});
}

TEST_P(ClusterCheckpoint, LoadCreatesMissingTablesAndMovesBetweenDevices) {
  run_cluster({1, 2}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    run_training_steps(cluster, tables, 0, 3);
    cluster.save(get_path("first"));

    Cluster local_cluster = Cluster::local();
    local_cluster.load(get_path("first"));
    const Table adam_table = local_cluster.find_table("rule 3");
    EXPECT_EQ(adam_table.options().device, Device::cpu());
    EXPECT_EQ(adam_table.options().weight_decay, 0.01);
    EXPECT_EQ(adam_table.learning_rate(), 0.07);
    EXPECT_EQ(read_weight_bits({adam_table}), read_weight_bits({tables[3]}));
    local_cluster.save(get_path("second"));

    run_training_steps(cluster, tables, 3, 5);
    const Bits bits_after_step_5 = read_weight_bits(tables);
    cluster.load(get_path("second"));
    run_training_steps(cluster, tables, 3, 5);
    EXPECT_EQ(read_weight_bits(tables), bits_after_step_5);
  });
}

TEST_P(ClusterCheckpoint, LoadReshardsMultiChunkTableAndTableWithFewerRowsThanShards) {
  Floats weights(std::int64_t{150'001} * 64);
  std::ranges::iota(weights, 0);
  for (const int server_count : {1, 3, 2, 2}) {
    run_cluster({1, server_count}, [&](Cluster& cluster) {
      TableOptions options = make_sgd_table_options(150'001, 64);
      options.optimizer = RowwiseAdagrad{};
      const Table table = cluster.table(options);
      const Table tiny_table = cluster.table(make_sgd_table_options(1, 1, "tiny"));
      if (server_count == 1) {
        table.assign_all(weights);
        tiny_table.assign_all(Floats{7});
      } else {
        cluster.load(get_path("c"));
      }
      EXPECT_TRUE(to_floats(table.lookup(Ids{0, 77'777, 150'000}).values()[1]) ==
                  to_floats(Tensor(weights, {150'001, 64})[77'777]));
      if (get_device().is_cpu()) EXPECT_TRUE(read_all_rows(table) == weights);
      EXPECT_EQ(read_all_rows(tiny_table), Floats{7});
      cluster.save(get_path("c"));
    });
  }
}

TEST_P(ClusterCheckpoint, LoadIntoLargerTableKeepsExtraRows) {
  run_cluster({1, 2}, [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(3)).assign_all(Floats{1, 2, 3});
    cluster.save(get_path("c"));
  });
  for (const int server_count : {2, 3}) {
    run_cluster({1, server_count}, [&](Cluster& cluster) {
      const Table table = cluster.table(make_sgd_table_options(5));
      table.assign_all(Floats(5, 9));
      cluster.load(get_path("c"));
      EXPECT_EQ(read_all_rows(table), (Floats{1, 2, 3, 9, 9}));
    });
  }
}

TEST_P(ClusterCheckpoint, LoadRestoresSelectedTablesOrOnlyWeights) {
  run_cluster({2, 0}, [&](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(2, 1, "a");
    options.optimizer = Adam{};
    cluster.table(options).assign_all(Floats{1, 2});
    cluster.table(make_sgd_table_options(2, 1, "b"));
    cluster.step();
    cluster.save(get_path("c"));
  });
  run_with_two_workers([&](Cluster& cluster) {
    const Table unsaved_table = cluster.table(make_sgd_table_options(1, 1, "fresh"));
    const Table table = cluster.table(make_sgd_table_options(2, 1, "a"));
    EXPECT_THAT(get_error_message([&] { cluster.load(get_path("c")); }),
                HasSubstr("no table 'fresh', only 'a', 'b'"));
    EXPECT_THAT(get_error_message([&] { cluster.load(get_path("c"), {.tables = {{"a"}}}); }),
                HasSubstr("optimizer adam, but the cluster's has sgd"));
    cluster.load(get_path("c"), {.tables = {{"a"}}, .weights_only = true});
    EXPECT_THROW(cluster.find_table("b"), InvalidArgument);
    table.push(make_selected_rows({0}, {1}, 2));
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_all_rows(table), (Floats{-1, 2}));
    EXPECT_EQ(read_all_rows(unsaved_table), Floats{0});
  });
}

TEST_P(ClusterCheckpoint, LoadReturnsBlobsOfManifestWithSeveralChunks) {
  run_cluster({4, 1}, [&](Cluster& cluster) {
    const auto make_blob = [](int rank) { return std::string(64 << 10, static_cast<char>(rank)); };
    cluster.save(get_path("c"), {.blob = make_blob(cluster.rank())});
    EXPECT_TRUE(cluster.load(get_path("c")).blobs ==
                (std::vector{make_blob(0), make_blob(1), make_blob(2), make_blob(3)}));
  });
}

TEST_P(ClusterCheckpoint, SaveAndLoadPreserveBlobsLearningRatesAndTableName) {
  const std::string name = "../\"\xc3\xa9\"\n";
  const std::string binary_blob("\0\xff:", 3);
  run_with_two_workers([&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1, 1, name));
    table.set_learning_rate(0.1 + cluster.rank());
    cluster.save(get_path("a b/c/"),
                 {.blob = cluster.rank() == 0 ? binary_blob : std::string(65'536, 'x')});
    EXPECT_THAT(get_error_message([&] {
                  cluster.save(get_path("a b/c"),
                               {.blob = std::string(65'536 + cluster.rank(), 'x')});
                }),
                HasSubstr("65537"));
    table.set_learning_rate(5);
    EXPECT_THAT(cluster.load(get_path("a b/c")).blobs,
                ElementsAre(binary_blob, testing::SizeIs(65'536)));
    EXPECT_EQ(table.learning_rate(), 0.1 + cluster.rank());
  });
  run_once([&] {
    EXPECT_THAT(list_entry_names(get_path("a b/c")),
                ElementsAre(StartsWith("data-"), "gradshard.json", "gradshard.lock"));
  });
}

TEST_P(ClusterCheckpoint, SaveIncludesStartedStepsAndKeepsBufferedPushes) {
  run_with_two_workers([&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    table.push(make_selected_rows({0}, {1}, 1));
    cluster.step_async();
    if (cluster.rank() == 1) table.push(make_selected_rows({0}, {10}, 1));
    cluster.save(get_path("c"));
    EXPECT_THAT(get_error_message([&] { cluster.load(get_path("c")); }),
                HasSubstr("rank 1 has pushed"));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), Floats{-12});
    cluster.load(get_path("c"));
    EXPECT_EQ(read_all_rows(table), Floats{-2});
  });
}

TEST_P(ClusterCheckpoint, SaveThrowsWhenWorkersPassDifferentDirectories) {
  run_with_two_workers([&](Cluster& cluster) {
    EXPECT_THAT(get_error_message<MismatchError>(
                    [&] { cluster.save(get_path(std::to_string(cluster.rank()))); }),
                HasSubstr("rank 1 called save to " + get_path("1")));
    EXPECT_TRUE(cluster.step({.raise_flag = cluster.rank() == 1}).is_flag_raised);
    EXPECT_FALSE(cluster.step().is_flag_raised);
  });
}

TEST_P(ClusterCheckpoint, SaveNextKeepsNewestCheckpointsAndUserFiles) {
  run_cluster({2, 2}, [&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    EXPECT_FALSE(cluster.load_newest(get_path("s")));
    for (const char* blob : {"1", "2", "3", "4"}) {
      const auto saved_directory = cluster.save_next(get_path("s"), 2, {.blob = blob});
      if (*blob == '1' && cluster.rank() == 0) write_file(saved_directory / "notes.txt", "mine");
    }
    EXPECT_EQ(cluster.load_newest(get_path("s"))->blobs.front(), "4");
    EXPECT_THAT(list_entry_names(get_path("s")),
                ElementsAre("checkpoint-000001", "checkpoint-000003", "checkpoint-000004",
                            "gradshard.lock"));
    EXPECT_THAT(list_entry_names(get_path("s/checkpoint-000001")), ElementsAre("notes.txt"));

    EXPECT_THAT(get_error_message([&] { cluster.save_next(get_path("s"), 0); }),
                HasSubstr("at least 1"));
    EXPECT_THAT(get_error_message([&] { cluster.save(get_path("s")); }), HasSubstr("a series"));
    EXPECT_THAT(get_error_message([&] { cluster.load(get_path("s")); }), HasSubstr("load_newest"));
  });
}

}  // namespace
}  // namespace gradshard
