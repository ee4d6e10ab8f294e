#include <numeric>

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

class ClusterLookup : public ClusterTest {
 protected:
  /// Row `i` is {2i, 2i + 1}.
  static Table create_iota_table(Cluster& cluster, std::int64_t row_count = 10) {
    Table table = cluster.table(make_sgd_table_options(row_count, 2));
    Floats weights(cluster.rank() == 0 ? 2 * row_count : 0);
    std::ranges::iota(weights, 0);
    table.assign_all(copy_to_device(weights));
    return table;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterLookup, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterLookup, LookupReturnsOneRowPerIdInShapeOfIds) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_iota_table(cluster);
    const Tensor id_matrix = copy_to_device({std::vector<std::int32_t>{9, 0, 4, 9}, {2, 2}});
    const Found found = table.lookup(id_matrix.transpose(0, 1));
    EXPECT_EQ(found.values().shape(), (Shape{2, 2, 2}));
    EXPECT_EQ(found.values().device(), get_device());
    EXPECT_EQ(to_floats(found.values()), (Floats{18, 19, 8, 9, 0, 1, 18, 19}));
    EXPECT_EQ(table.lookup(id_matrix[1][0]).values().shape(), Shape{2});
  });
}

TEST_P(ClusterLookup, EmptyLookupHasTableDim) {
  run_with_two_workers([](Cluster& cluster) {
    const Table table = create_iota_table(cluster);
    const Found found = table.lookup(make_ids(Ids(cluster.rank(), 3)));
    EXPECT_EQ(found.values().shape(), (Shape{cluster.rank(), 2}));
    cluster.step(found, copy_to_device(Floats(2L * cluster.rank(), 1)));
    EXPECT_EQ(read_rows(table, {3}), (Floats{5, 6}));
  });
}

TEST_P(ClusterLookup, LookupWritesToStridedOutput) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_iota_table(cluster);
    const Tensor output_buffer = make_matrix(Floats(6, -1), 3);
    const Found found =
        table.lookup(make_ids({1, 2}), {.out = output_buffer.strided({2, 2}, {3, 1})});
    EXPECT_EQ(found.values().raw(), output_buffer.raw());
    EXPECT_EQ(to_floats(output_buffer), (Floats{2, 3, -1, 4, 5, -1}));
  });
}

TEST_P(ClusterLookup, ResultOutlivesIdsLaterStepsAndCluster) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_iota_table(cluster);
    const Tensor ids = make_ids({1});
    const Found found = table.lookup(ids);
    ids.copy_from(Ids{7});
    for (int step = 0; step < 3; ++step) cluster.step(found, copy_to_device(Floats{1, 1}));
    EXPECT_EQ(read_rows(table, {1, 7}), (Floats{-1, 0, 14, 15}));

    const Cluster previous_cluster = std::exchange(cluster, Cluster::local());
    EXPECT_EQ(to_floats(found.values()), (Floats{2, 3}));
    EXPECT_THAT(get_error_message([&] { cluster.step(found, Floats{1, 1}); }),
                HasSubstr("another cluster"));
  });
  std::optional<Cluster> cluster = Cluster::local();
  const Table table = create_iota_table(*cluster);
  const Found found = table.lookup(make_ids({1}));
  cluster.reset();
  EXPECT_EQ(to_floats(found.values()), (Floats{2, 3}));
  EXPECT_THAT(get_error_message([&] { table.lookup(make_ids({1})); }), HasSubstr("closed"));
}

TEST_P(ClusterLookup, SparseMaskPreservesDuplicatesAndOrder) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_iota_table(cluster);
    const SelectedRows mask = make_selected_rows({7, 0, 7}, Floats(6, 0), 10, 2);
    const SelectedRows masked = table.sparse_mask(mask);
    EXPECT_EQ(to_ids(masked.rows()), (Ids{7, 0, 7}));
    EXPECT_EQ(to_floats(masked.values()), (Floats{14, 15, 0, 1, 14, 15}));
    EXPECT_EQ(to_floats(table.sparse_mask(mask.to_coo()).values()), to_floats(masked.values()));

    const CooTensor element_mask(make_ids({7, 0, 7, 7, /**/ 1, 0, 0, 1}).reshape({2, 4}),
                                 copy_to_device(Floats(4, 0)), {10, 2});
    const CooTensor masked_elements = table.sparse_mask(element_mask);
    EXPECT_EQ(to_floats(masked_elements.values()), (Floats{15, 0, 14, 15}));
    EXPECT_FALSE(masked_elements.is_coalesced());
    EXPECT_TRUE(table.sparse_mask(element_mask.coalesce()).is_coalesced());
  });
}

TEST_P(ClusterLookup, SparseMaskAndPushAcceptCsrAndCsc) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_iota_table(cluster, 3);
    const Tensor dense = make_matrix({0, 1, 0, 0, 2, 3}, 2);
    const auto csr = CompressedTensor::from_dense(dense, Layout::csr);
    const auto csc = CompressedTensor::from_dense(dense, Layout::csc);
    EXPECT_EQ(to_floats(table.sparse_mask(csr).values()), (Floats{1, 4, 5}));
    EXPECT_EQ(to_floats(table.sparse_mask(csc).values()), (Floats{4, 1, 5}));
    EXPECT_THAT(get_error_message([&] { table.sparse_mask(csr.transpose()); }),
                HasSubstr("shape (3, 2)"));

    table.push(csr);
    table.push(csc);
    table.push(hsmm(CooTensor::from_dense(make_matrix({0, 10, 0}, 1)), make_matrix({1, 2}, 2)));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{0, -1, -8, -17, 0, -1}));
  });
}

TEST_P(ClusterLookup, AssignKeepsLastValueOfHighestRank) {
  run_with_two_workers([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(3));
    if (cluster.rank() == 0) {
      table.assign(make_ids({0, 1, 0}), copy_to_device(Floats{1, 2, 3}));
    } else {
      table.assign(make_ids({1}), copy_to_device(Floats{4}));
    }
    EXPECT_EQ(read_all_rows(table), (Floats{3, 4, 0}));
  });
}

TEST_P(ClusterLookup, AssignAllWritesEveryRowInMultipleRounds) {
  run_cluster({2, 0}, [](Cluster& cluster) {
    Floats expected(500'002);
    std::ranges::iota(expected, 0);
    const Table table = create_iota_table(cluster, 250'001);
    EXPECT_TRUE(read_all_rows(table) == expected);

    if (cluster.rank() == 0) table.assign_all(copy_to_device(expected));
    if (cluster.rank() == 1) table.assign(make_ids({250'000}), copy_to_device(Floats{-1, -1}));
    EXPECT_EQ(read_rows(table, {250'000}), (Floats{-1, -1}));
  });
}

TEST_P(ClusterLookup, AsyncCallsTakeEffectInStartOrder) {
  run_with_two_workers([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(5));
    std::vector<Ticket<SelectedRows>> pulls;
    std::vector<Ticket<StepReport>> steps;
    for (int step = 0; step < 12; ++step) {
      pulls.push_back(table.sparse_mask_async(make_selected_rows({4}, {0}, 5)));
      table.push(make_selected_rows({4}, {1}, 5));
      steps.push_back(cluster.step_async());
      table.lookup_async(make_ids({0, 1}));  // The ticket is discarded.
    }
    for (int i = 0; i < 12; ++i) {
      const int step = cluster.rank() == 0 ? i : 11 - i;
      EXPECT_EQ(to_floats(pulls[step].wait().values()), Floats{-2.F * static_cast<float>(step)});
      EXPECT_EQ(steps[step].wait().step, step + 1);
      EXPECT_EQ(steps[step].wait().step, step + 1);
    }
  });
}

}  // namespace
}  // namespace gradshard
