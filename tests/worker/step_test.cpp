#include <cmath>

#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

using ClusterStep = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterStep, kCpuAndGpu, threads, mpi, service);
INSTANTIATE_ON_SOCKETS(ClusterStep);

TEST_P(ClusterStep, StepAppliesOptimizerOnceToSumOfAllWorkers) {
  run_with_two_workers([](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(4);
    options.optimizer = Adagrad{.lr = 1, .eps = 0};
    const Table table = cluster.table(options);
    table.push(cluster.rank() == 0 ? make_selected_rows({1, 2}, {3, 5}, 4)
                                   : make_selected_rows({1}, {4}, 4));
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_all_rows(table), (Floats{0, -1, -1, 0}));  // Two updates would give -1.8.
  });
}

TEST_P(ClusterStep, MeanDividesByWorkerCountBeforeClipping) {
  run_cluster({4, 0}, [](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(2);
    options.clip_norm = 5;
    const Table table = cluster.table(options);
    if (cluster.rank() < 2) table.push(make_selected_rows({0, 1}, {6, 16}, 2));
    cluster.step({.reduction = Reduction::mean});
    EXPECT_TRUE(is_close(read_all_rows(table), {-3, -5}));
  });
}

TEST_P(ClusterStep, StepSucceedsWhenWorkerOrTableHasNoPush) {
  run_with_two_workers([](Cluster& cluster) {
    const Table unused_table = cluster.table(make_sgd_table_options(1, 1, "unused"));
    const Table table = cluster.table(make_sgd_table_options(2));
    cluster.step();
    if (cluster.rank() == 1) table.push(make_selected_rows({1}, {2}, 2));
    EXPECT_EQ(cluster.step().step, 2);
    EXPECT_EQ(read_all_rows(table), (Floats{0, -2}));
    EXPECT_EQ(read_all_rows(unused_table), Floats{0});
  });
}

TEST_P(ClusterStep, PushesAccumulateAndAreVisibleOnlyAfterStep) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(3, 2));
    const Found found = table.lookup(make_ids({2, 0}));
    const Tensor gradients = copy_to_device(Floats{1, 2, 3, 4});
    table.push(found, gradients);
    table.push(found, gradients);
    gradients.copy_from(Floats(4, 1000));  // A push does not read its input after it returns.
    table.push(make_selected_rows({1, 1}, {1, 1, 2, 2}, 3, 2).to_coo());
    table.push(
        CooTensor(make_ids({0, 0, 1, 1}).reshape({2, 2}), copy_to_device(Floats{10, 20}), {3, 2}));
    EXPECT_THAT(read_all_rows(table), testing::Each(0));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{-6, -38, -3, -3, -2, -4}));
  });
}

TEST_P(ClusterStep, EmptyPushFromAnyWorkerAdvancesTableStepCount) {
  const auto program = [](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(9);
    options.optimizer = Adam{.lr = 1};
    const Table table = cluster.table(options);
    ReferenceTable reference(options, Floats(9, 0));
    cluster.step();  // Does not count.
    if (cluster.rank() == cluster.workers() - 1) table.push(make_selected_rows({}, {}, 9));
    cluster.step();
    reference.push({}, {});
    reference.step();

    const Ids all_ids{0, 1, 2, 3, 4, 5, 6, 7, 8};
    if (cluster.rank() == 0) table.push(make_selected_rows(all_ids, Floats(9, 1), 9));
    cluster.step();
    reference.push(all_ids, Floats(9, 1));
    reference.step();
    EXPECT_TRUE(is_close(read_all_rows(table), reference.get_weights()));
  };
  run_cluster({1, 0}, program);
  run_with_two_workers(program);
}

TEST_P(ClusterStep, StepUsesLearningRateSetBeforeIt) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    for (const double lr : {1.0, 0.25, 0.0, 8.0}) {
      table.push(make_selected_rows({0}, {1}, 1));
      table.set_learning_rate(lr);
      cluster.step_async();
    }
    EXPECT_EQ(read_all_rows(table), Floats{-9.25});
  });
}

TEST_P(ClusterStep, StepReportsSkippedRowsOfAllShardsToEveryWorker) {
  run_with_two_workers([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(4));
    table.push(
        make_selected_rows({0, 1, 2, 3}, {3e38, 3e38, 3e38, 1}, 4));  // Only the sums overflow.
    EXPECT_EQ(cluster.step().skipped_rows, 3);
    EXPECT_EQ(read_all_rows(table), (Floats{0, 0, 0, -2}));
  });
}

TEST_P(ClusterStep, StepReadsStridedGradients) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2, 2));
    const Found found = table.lookup(make_ids({1, 0, 1}));
    const Tensor gradients = copy_to_device(Floats{1, 2, 3, 4, 5, 6});
    cluster.step(found, gradients.reshape({2, 3}).transpose(0, 1));
    EXPECT_EQ(read_all_rows(table), (Floats{-2, -5, -4, -10}));
    cluster.step(found, gradients.strided({3, 2}, {0, 1}));
    EXPECT_EQ(read_all_rows(table), (Floats{-3, -7, -6, -14}));
    cluster.step(found, gradients.strided({3, 2}, {0, 0}));
    EXPECT_EQ(read_all_rows(table), (Floats{-4, -8, -8, -16}));
  });
}

TEST_P(ClusterStep, StepUpdatesMultipleTablesAndRepeatedTable) {
  run_with_one_worker([](Cluster& cluster) {
    const Table wide_table = cluster.table(make_sgd_table_options(3, 2, "wide"));
    const Table narrow_table = cluster.table(make_sgd_table_options(2, 1, "narrow"));
    const Found found = cluster.lookup({{wide_table, make_ids({2})},
                                        {narrow_table, make_ids({0, 1})},
                                        {wide_table, make_ids({2})}});
    cluster.step(found, {copy_to_device(Floats{1, 2}), copy_to_device(Floats{3, 4}),
                         copy_to_device(Floats{10, 20})});
    EXPECT_EQ(read_rows(wide_table, {2}), (Floats{-11, -22}));
    EXPECT_EQ(read_all_rows(narrow_table), (Floats{-3, -4}));
  });
}

TEST_P(ClusterStep, StepUpdatesMoreTablesThanFitInOneKernelLaunch) {
  run_with_two_workers([](Cluster& cluster) {
    std::vector<TableIds> lookups;
    std::vector<Tensor> gradients;
    for (std::int64_t index = 0; index < 70; ++index) {
      const Table table =
          cluster.table(make_sgd_table_options(index + 1, index % 5 + 1, std::to_string(index)));
      lookups.push_back({table, make_ids(Ids(index % 3, index))});
      gradients.push_back(
          copy_to_device(Floats(index % 3 * table.dim(), static_cast<float>(index))));
    }
    cluster.step(cluster.lookup(lookups), gradients);
    const Found found = cluster.lookup(lookups);
    for (int index = 0; index < found.size(); ++index) {
      EXPECT_EQ(to_floats(found.values(index)),
                Floats(gradients[index].numel(), -2.F * (index % 3 * index)));
    }
  });
}

TEST_P(ClusterStep, StepAcceptsAnyMixOfHostAndDeviceMemory) {
  run_with_one_worker([](Cluster& cluster) {
    for (int device_mask = 0; device_mask < 16; ++device_mask) {
      const auto select_device = [&](int bit) {
        return (device_mask >> bit & 1) != 0 ? get_device() : Device::cpu();
      };
      TableOptions options = make_sgd_table_options(3, 1, std::to_string(device_mask));
      options.device = select_device(0);
      const Table table = cluster.table(options);
      const Tensor ids = Tensor(Ids{2, 0, 2}).to(select_device(1));
      const Tensor out = Tensor::empty({3, 1}, DType::float32, select_device(2));
      const Tensor gradients = Tensor(Floats{1, 2, 3}).to(select_device(3));
      cluster.step(table.lookup(ids, {.out = out}), gradients);
      table.push(table.lookup(ids), gradients);
      table.push(make_selected_rows({0}, {1}, 3));
      cluster.step();
      table.lookup(ids, {.out = out});
      EXPECT_EQ(to_floats(out), (Floats{-8, -5, -8})) << device_mask;
    }
  });
}

}  // namespace
}  // namespace gradshard
