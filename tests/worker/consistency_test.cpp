// The async and bounded consistency modes, with dedicated servers or on a service.

#include <atomic>
#include <cmath>
#include <numeric>
#include <thread>

#include "core/embedding/placement.h"
#include "tests/support/checkpoint_fixture.h"
#include "tests/support/processes.h"

namespace gradshard {
namespace {

using namespace std::chrono_literals;
using testing::Each;

ClusterOptions make_async_options() { return {.consistency = Consistency::async}; }

using ClusterConsistency = CheckpointTest;
INSTANTIATE_ON_TRANSPORTS(ClusterConsistency, kCpuAndGpu, threads, mpi, service);
INSTANTIATE_ON_SOCKETS(ClusterConsistency);

TEST_P(ClusterConsistency, AsyncStepUpdatesWithoutWaitingForOtherWorkers) {
  for (const int server_count : {1, 3}) {
    const auto program = [](Cluster& cluster) {
      TableOptions options = make_sgd_table_options(4);
      options.optimizer = Adagrad{.lr = 1, .eps = 0};
      const Table table = cluster.table(options);
      for (const int active_rank : {1, 0}) {
        if (cluster.rank() == active_rank) {
          table.push(make_selected_rows({1}, {active_rank == 1 ? 3.F : 4.F}, 4));
          EXPECT_EQ(cluster.step().step, 1);
          EXPECT_TRUE(is_close(read_rows(table, {1}), {active_rank == 1 ? -1 : -1.8}));
        }
        cluster.barrier();
      }
    };
    run_cluster({2, server_count}, program, make_async_options());
  }
}

TEST_P(ClusterConsistency, AsyncStepsLoseNoUpdateAndUpdateRowsAtomically) {
  const auto program = [](Cluster& cluster) {
    constexpr std::int64_t kDim = 3000;
    const Table table = cluster.table(make_sgd_table_options(40, kDim));
    Ids all_ids(40);
    std::ranges::iota(all_ids, 0);
    for (int step = 0; step < 10 * (1 + cluster.rank()); ++step) {
      table.push(make_selected_rows(all_ids, Floats(40 * kDim, -1), 40, kDim));
      cluster.step_async();
      const Tensor found = table.lookup(make_ids(all_ids)).values();
      for (const std::int64_t row : all_ids) {
        const Floats values = to_floats(found[row]);
        ASSERT_EQ(values, Floats(kDim, values[0]));
        ASSERT_GT(values[0], step);
      }
    }
    cluster.barrier();
    EXPECT_EQ(read_all_rows(table), Floats(40 * kDim, 60));
  };
  run_cluster({3, 2}, program, {.piece_bytes = 50'000, .consistency = Consistency::async});
}

TEST_P(ClusterConsistency, BoundedStepBlocksUntilSlowestWorkerAdvancesOrLeaves) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    const auto start_increment_step = [&] {
      table.push(make_selected_rows({cluster.rank()}, {-1}, 2));
      return cluster.step_async();
    };
    if (cluster.rank() == 0) {
      for (int step = 1; step < 12; ++step) start_increment_step();
      EXPECT_EQ(start_increment_step().wait().step, 12);
      return;
    }
    for (const float local_step_count : {0, 1, 2}) {
      wait_until([&] { return read_rows(table, {0})[0] >= local_step_count + 2; });
      std::this_thread::sleep_for(30ms);
      EXPECT_EQ(read_all_rows(table), (Floats{local_step_count + 2, local_step_count}));
      start_increment_step().wait();
    }
  };
  for (const int server_count : {1, 2})
    run_cluster({2, server_count}, program, {.consistency = Consistency::bounded, .staleness = 2});
}

TEST_P(ClusterConsistency, BoundedStepDoesNotBlockOnWorkerAtBarrier) {
  const auto program = [](Cluster& cluster) {
    for (int step = 0; step < 5 * cluster.rank(); ++step) cluster.step();
    cluster.barrier();
    EXPECT_EQ(cluster.steps(), 5 * cluster.rank());
  };
  run_cluster({2, 2}, program, {.consistency = Consistency::bounded, .staleness = 1});
}

TEST_P(ClusterConsistency, AsyncSaveAndLoadSucceedWhileOtherWorkersPush) {
  // Each push adds 1 to Adagrad's sum, so the current weight determines the next update.
  const auto program = [&](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(300'000, 16);
    options.optimizer = Adagrad{.lr = 1, .eps = 0};
    const Table table = cluster.table(options);
    const Ids boundary_ids{0, 1, 299'998, 299'999};
    const auto push_and_step = [&] {
      table.push(make_selected_rows(boundary_ids, Floats(4L * 16, -1), table.rows(), 16));
      cluster.step();
    };
    if (cluster.rank() == 1) cluster.save(get_checkpoint_name("c"));
    for (int step = 0; step < 100 && cluster.rank() == 0; ++step) push_and_step();
    cluster.barrier();
    if (cluster.rank() == 0) return;

    cluster.load(get_checkpoint_name("c"));
    const Floats before = read_rows(table, boundary_ids);
    push_and_step();
    const Floats after = read_rows(table, boundary_ids);
    for (std::size_t i = 0; i < before.size(); ++i) {
      float expected = 0;
      float push_count = 0;
      while (expected <= before[i]) expected += 1 / std::sqrt(++push_count);
      EXPECT_EQ(after[i], expected);
    }
    EXPECT_NEAR(before[0] + before[16], before[32] + before[48], 1e-5);
  };
  run_cluster({2, 2}, program, make_async_options());
}

TEST_P(ClusterConsistency, AsyncStepThatOneShardRejectsIsAppliedOnNone) {
  if (get_device().is_cuda()) GTEST_SKIP() << "hashed tables are on the host";
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table({.name = "keys",
                                       .dim = 1,
                                       .optimizer = Sgd{.lr = 1},
                                       .init = Zeros{},
                                       .hashed = Hashed{.memory_limit = 6400}});
    Ids keys{0};
    const detail::Placement placement(2);
    for (std::int64_t key = 1; keys.size() < 1000; ++key) {
      if (placement.get_shard_of_key(key) != placement.get_shard_of_key(0)) keys.push_back(key);
    }
    table.push(make_selected_rows(keys, Floats(keys.size(), -1), 0));
    EXPECT_THROW(cluster.step(), OutOfMemory);
    cluster.discard_pushes();
    EXPECT_EQ(read_rows(table, {0}), Floats{0});
    table.push(make_selected_rows({0, keys[1]}, {-2, -3}, 0));
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_rows(table, {0, keys[1], keys[2]}), (Floats{2, 3, 0}));
  };
  run_cluster({1, 2}, program, make_async_options());
}

TEST_P(ClusterConsistency, AsyncAssignNeedsOnlyOneWorker) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(300'000));
    if (cluster.rank() == 1) table.assign_all(Floats(300'000, 7));
    cluster.barrier();
    EXPECT_THAT(read_all_rows(table), Each(7));
  };
  run_cluster({2, 2}, program, make_async_options());
}

TEST(Consistency, InvalidOptionsThrowAndTimeoutNamesSlowestWorker) {
  EXPECT_THAT(
      get_error_message([] { Cluster::run_threads(2, make_async_options(), [](Cluster&) {}); }),
      HasSubstr("requires dedicated servers"));
  EXPECT_THAT(get_error_message([] { Cluster::local({.staleness = 1}); }),
              HasSubstr("requires bounded"));
  std::atomic<bool> has_failed = false;
  const ClusterOptions options{
      .servers = 1, .timeout = 1s, .consistency = Consistency::bounded, .staleness = 1};
  Cluster::run_threads(3, options, [&](Cluster& cluster) {
    if (!cluster.is_worker()) return void(cluster.serve());
    if (cluster.rank() == 1) return wait_until([&] { return has_failed.load(); });
    cluster.step();
    EXPECT_THAT(
        get_error_message<PeerError>([&] { cluster.step(); }),
        AllOf(HasSubstr("step 2"), HasSubstr("server rank 2, which is waiting for worker 1")));
    has_failed = true;
  });
}

}  // namespace
}  // namespace gradshard
