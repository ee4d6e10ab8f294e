// The calls on gradients between their push and their step.

#include <cmath>

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

using testing::DoubleEq;
using testing::ElementsAre;

using ClusterPendingGradient = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterPendingGradient, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterPendingGradient, ScaleChangesOnlyEarlierPushesOfItsTable) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2, 2));
    const Table other = cluster.table(make_sgd_table_options(1, 1, "other"));
    table.scale_pushes(0);
    table.push(make_selected_rows({1, 1}, {1, 2, 3, 4}, 2, 2));
    other.push(make_selected_rows({0}, {1}, 1));
    table.scale_pushes(0.5);
    table.push(make_selected_rows({0}, {1, 1}, 2, 2));
    table.scale_pushes(copy_to_device(Floats{4}));
    table.push(make_selected_rows({1}, {1, 1}, 2, 2));
    EXPECT_THAT(get_error_message([&] { table.scale_pushes(Floats{1, 2}); }),
                HasSubstr("table 'items': factor must be one float32"));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{-4, -4, -9, -13}));
    EXPECT_EQ(read_all_rows(other), Floats{-1});
  });
}

TEST_P(ClusterPendingGradient, DiscardedTableIsNotStepped) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    const Table other = cluster.table(make_sgd_table_options(1, 1, "other"));
    for (const Table& pushed : {table, other, table}) pushed.push(make_selected_rows({0}, {1}, 1));
    table.discard_pushes();
    EXPECT_FALSE(table.has_pushes());
    ASSERT_EQ(cluster.get_pushed_tables().size(), 1);
    EXPECT_EQ(cluster.get_pushed_tables().front().uid(), other.uid());
    cluster.step();
    EXPECT_FALSE(other.has_pushes());
    EXPECT_EQ(read_all_rows(table), Floats{0});
    EXPECT_EQ(table.read_step_count(), 0);
    EXPECT_EQ(read_all_rows(other), Floats{-1});
  });
}

TEST_P(ClusterPendingGradient, StepOfSomeTablesKeepsTheOthersPending) {
  for (const int worker_count : {1, 2}) {
    run_cluster({worker_count, 0}, [](Cluster& cluster) {
      const Table table = cluster.table(make_sgd_table_options(1));
      const Table other = cluster.table(make_sgd_table_options(1, 1, "other"));
      const Floats expected{-static_cast<float>(cluster.workers())};
      for (const Table& pushed : {table, other}) pushed.push(make_selected_rows({0}, {1}, 1));
      cluster.step_tables({other});
      EXPECT_EQ(read_all_rows(table), Floats{0});
      EXPECT_EQ(read_all_rows(other), expected);
      cluster.step();
      EXPECT_EQ(read_all_rows(table), expected);
      EXPECT_EQ(read_all_rows(other), expected);
    });
  }
}

TEST_P(ClusterPendingGradient, ReadReturnsTheSumWithoutThePaddingRow) {
  run_with_one_worker([](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(3);
    options.padding_id = 0;
    const Table table = cluster.table(options);
    EXPECT_EQ(table.read_pushes().values.shape(), (Shape{0, 1}));
    table.push(make_selected_rows({2, 0, 2}, {1, 5, 2}, 3));
    table.push(make_selected_rows({2}, {4}, 3));
    const PushedRows pushed = table.read_pushes();
    EXPECT_EQ(to_ids(pushed.ids), Ids{2});
    EXPECT_EQ(to_floats(pushed.values), Floats{7});
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{0, 0, -7}));
  });
}

TEST_P(ClusterPendingGradient, NormIsThatOfTheSumOverWorkersAndChangesNothing) {
  run_with_two_workers([](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(4);
    options.padding_id = 3;
    const Table dense = cluster.table(options);
    const Table unused = cluster.table(make_sgd_table_options(1, 1, "unused"));
    const Table hashed = cluster.table({.name = "keys", .dim = 1, .hashed = Hashed{}});
    if (cluster.rank() == 0) {
      dense.push(make_selected_rows({0, 1, 3}, {5, 1, 100}, 4));
      dense.push(make_selected_rows({1}, {-5}, 4));
      hashed.push(SelectedRows(Ids{7}, Tensor(Floats{-2}, {1, 1}), 8));
    } else {
      dense.push(make_selected_rows({0}, {-2}, 4));
    }
    EXPECT_THAT(cluster.compute_push_norms({hashed, dense, unused, dense}),
                ElementsAre(2, 5, 0, 5));
    EXPECT_THAT(cluster.compute_push_norms({dense}, {.order = 1}), ElementsAre(7));
    EXPECT_THAT(cluster.compute_push_norms({dense}, {INFINITY, Reduction::mean}), ElementsAre(2));
    EXPECT_EQ(hashed.list_keys().numel(), 0);
    EXPECT_EQ(dense.read_step_count(), 0);
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_all_rows(dense), (Floats{-3, 4, 0, 0}));
  });
}

TEST_P(ClusterPendingGradient, NormIsBitwiseIdenticalOnAnyShardCount) {
  constexpr std::int64_t kRowCount = 300;
  constexpr std::int64_t kDim = 11;
  for (const int worker_count : {1, 2}) {
    std::vector<double> norms;
    for (const int server_count : {0, 1, 3}) {
      run_cluster({worker_count, server_count}, [&](Cluster& cluster) {
        const Table table = cluster.table(make_sgd_table_options(kRowCount, kDim));
        Random random(cluster.rank());
        table.push(make_selected_rows(random.draw_skewed_ids(1000, kRowCount),
                                      random.draw_floats(1000 * kDim), kRowCount, kDim));
        const double norm = cluster.compute_push_norms({table}).front();
        cluster.step();
        double square_sum = 0;
        for (const double weight : read_all_rows(table)) square_sum += weight * weight;
        EXPECT_NEAR(norm, std::sqrt(square_sum), 1e-12 * norm);
        if (cluster.rank() == 0) norms.push_back(norm);
      });
    }
    for (const double norm : norms) EXPECT_EQ(norm, norms.front());
  }
}

TEST_P(ClusterPendingGradient, NormCoversTheRangeOfFloatsAndPropagatesNonFiniteValues) {
  run_cluster({2, 2}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(4));
    for (const float value : {0x1p-149F, -0x1p127F, -INFINITY, NAN}) {
      if (cluster.rank() == 1) table.push(make_selected_rows({0, 1, 2, 3}, {value, 0, 0, 0}, 4));
      for (const double order : {1.0, 2.0, double{INFINITY}}) {
        EXPECT_THAT(cluster.compute_push_norms({table}, {order}).front(),
                    testing::NanSensitiveDoubleEq(std::fabs(value)));
      }
      table.discard_pushes();
    }
  });
}

TEST_P(ClusterPendingGradient, NormUsesTheWireType) {
  for (const int worker_count : {1, 2}) {
    run_cluster({worker_count, 0}, [](Cluster& cluster) {
      TableOptions options = make_sgd_table_options(1);
      options.wire = DType::bfloat16;
      const Table table = cluster.table(options);
      table.push(make_selected_rows({0}, {1025}, 1));
      EXPECT_THAT(cluster.compute_push_norms({table}), ElementsAre(1024 * cluster.workers()));
    });
  }
}

TEST_P(ClusterPendingGradient, NormThrowsWhenOrdersAreInvalidOrDiffer) {
  run_cluster({2, 2}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    table.push(make_selected_rows({0}, {1}, 1));
    EXPECT_THAT(get_error_message([&] { cluster.compute_push_norms({table}, {3}); }),
                HasSubstr("order must be 1, 2 or inf, not 3"));
    EXPECT_THAT(get_error_message<MismatchError>(
                    [&] { cluster.compute_push_norms({table}, {1.0 + cluster.rank()}); }),
                HasSubstr("rank 1 called compute_push_norms on 'items' with 2"));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), Floats{-2});
  });
}

TEST_P(ClusterPendingGradient, NormIsLocalInAsync) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    table.push(make_selected_rows({0}, {3}, 1));
    if (cluster.rank() == 1) EXPECT_THAT(cluster.compute_push_norms({table}), ElementsAre(3));
  };
  run_cluster({2, 1}, program, {.consistency = Consistency::async});
}

TEST_P(ClusterPendingGradient, NormSucceedsWhenItsKeysExceedTheMemoryLimit) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    const Table table =
        cluster.table({.name = "keys", .dim = 1, .hashed = Hashed{.memory_limit = 40}});
    table.push(SelectedRows(Ids{0, 1, 2, 3}, Tensor(Floats(4, 1), {4, 1}), 4));
    EXPECT_THAT(cluster.compute_push_norms({table}), ElementsAre(DoubleEq(4)));
    EXPECT_THROW(cluster.step(), OutOfMemory);
  });
}

}  // namespace
}  // namespace gradshard
