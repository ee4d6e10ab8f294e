#include <future>

#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

using IdLists = std::vector<Ids>;

class ClusterPooling : public ClusterTest {
 protected:
  static RaggedTensor make_bags(const IdLists& lists) {
    return RaggedTensor::from_lists(lists, get_device());
  }

  static Table create_table_with_weights(Cluster& cluster, const Floats& weights,
                                         std::optional<std::int64_t> padding_id = {}) {
    TableOptions options = make_sgd_table_options(std::ssize(weights));
    options.padding_id = padding_id;
    Table table = cluster.table(options);
    table.assign_all(weights);
    return table;
  }

  static std::vector<Table> create_mixed_tables(Cluster& cluster,
                                                std::vector<ReferenceTable>& references) {
    std::vector<Table> tables;
    for (const std::int64_t dim : {1, 4, 7, 8, 9, 16, 32, 130}) {
      TableOptions options = make_sgd_table_options(50, dim, std::to_string(dim));
      options.optimizer = Sgd{.lr = 0.01};
      options.init = Uniform{-1, 1};
      if (dim % 2 == 0) options.padding_id = dim % 7;
      references.emplace_back(options, read_all_rows(tables.emplace_back(cluster.table(options))));
    }
    return tables;
  }

  /// The random bags, weights and gradient of one table in one step.
  struct Batch {
    Batch(Random& random, const Table& table, bool has_weights, Pooling pooling_mode)
        : pooling(pooling_mode) {
      for (std::int64_t bag = random.draw_index(40); bag > 0; --bag) {
        lists.push_back(
            random.draw_skewed_ids(bag == 1 ? 700 : random.draw_index(6), table.rows()));
        flat_ids.insert(flat_ids.end(), lists.back().begin(), lists.back().end());
      }
      weights = has_weights ? random.draw_floats(std::ssize(flat_ids)) : Floats(flat_ids.size(), 1);
      gradient = random.draw_floats(std::ssize(lists) * table.dim());
    }

    /// Compares the results with `reference`, and pushes the gradient to `reference`.
    void check_and_push(ReferenceTable& reference, const Table& table, const Floats& pooled,
                        const std::optional<Floats>& weight_gradients) const {
      const std::int64_t dim = table.dim();
      const std::vector<double> found = reference.lookup(flat_ids);
      std::vector<double> sums(gradient.size());
      std::vector<double> products(flat_ids.size());
      Floats row_gradients;
      for (std::size_t bag = 0, i = 0; bag < lists.size(); ++bag) {
        const auto count =
            std::ssize(lists[bag]) - std::ranges::count(lists[bag], table.options().padding_id);
        for (const std::int64_t id : lists[bag]) {
          double scale = pooling == Pooling::mean ? 1.0 / static_cast<double>(count) : 1;
          if (id == table.options().padding_id) scale = 0;
          for (std::int64_t column = 0; column < dim; ++column) {
            sums[bag * dim + column] += scale * weights[i] * found[i * dim + column];
            products[i] += scale * found[i * dim + column] * gradient[bag * dim + column];
            row_gradients.push_back(
                static_cast<float>(scale * weights[i] * gradient[bag * dim + column]));
          }
          ++i;
        }
      }
      EXPECT_TRUE(is_close(pooled, sums, 2e-3));
      if (weight_gradients) EXPECT_TRUE(is_close(*weight_gradients, products, 2e-3));
      reference.push(flat_ids, row_gradients);
    }

    Pooling pooling;
    IdLists lists;
    Ids flat_ids;
    Floats weights;
    Floats gradient;
  };
};
INSTANTIATE_ON_TRANSPORTS(ClusterPooling, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterPooling, PoolReturnsZerosForEmptyBagsAndAveragesAcrossShards) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_table_with_weights(cluster, {2, 4, 1, 3, 8});
    const RaggedTensor batch = make_bags({{}, {0, 1}, {}, {2, 3, 4}, {1, 1}, {}});
    EXPECT_EQ(to_floats(table.pool(batch).values()), (Floats{0, 6, 0, 12, 8, 0}));
    EXPECT_EQ(to_floats(table.pool(batch, {Pooling::mean}).values()), (Floats{0, 3, 0, 4, 4, 0}));
    for (const IdLists& empty_lists : {IdLists{}, IdLists{{}, {}}}) {
      const Found found = table.pool(make_bags(empty_lists), {Pooling::mean});
      EXPECT_EQ(found.values().shape(), (Shape{std::ssize(empty_lists), 1}));
      EXPECT_THAT(to_floats(found.values()), testing::Each(0));
      cluster.step(found, copy_to_device(Floats(empty_lists.size(), 1)));
    }
    EXPECT_EQ(read_all_rows(table), (Floats{2, 4, 1, 3, 8}));
  });
}

TEST_P(ClusterPooling, PoolExcludesPaddingFromSumsCountsAndUpdates) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_table_with_weights(cluster, {2, 100, 4}, 1);
    const Found found = table.pool(make_bags({{0, 1, 2, 1}, {1}}), {Pooling::mean});
    EXPECT_EQ(to_floats(found.values()), (Floats{3, 0}));
    cluster.step(found, copy_to_device(Floats{2, 7}));
    EXPECT_EQ(read_all_rows(table), (Floats{1, 100, 3}));
  });
}

TEST_P(ClusterPooling, SumIsExactBeyondFloat32IntegerRange) {
  run_cluster({1, 0}, [](Cluster& cluster) {
    constexpr std::int64_t kBagSize = (1 << 24) + 4096;
    const RaggedTensor single_bag({make_ids({0, kBagSize})},
                                  Tensor::zeros({kBagSize}, DType::int32, get_device()));
    EXPECT_EQ(to_floats(create_table_with_weights(cluster, {1}).pool(single_bag).values()),
              Floats{kBagSize});
  });
}

TEST_P(ClusterPooling, MixedTablesMatchReferenceAndAreBitwiseIdenticalOnAnyShardCount) {
  std::vector<std::uint32_t> expected_bits;
  run_with_one_worker([&](Cluster& cluster) {
    std::vector<ReferenceTable> references;
    const std::vector<Table> tables = create_mixed_tables(cluster, references);
    Random random(1);
    for (int step = 0; step < 16; ++step) {
      const bool has_weights = step % 4 > 1;
      const bool needs_gradient = step % 4 == 3;
      std::vector<Batch> batches;
      std::vector<TableBags> parts;
      std::vector<Tensor> gradients;
      for (const Table& table : tables) {
        const Batch& batch = batches.emplace_back(random, table, has_weights,
                                                  static_cast<Pooling>(random.draw_index(2)));
        parts.push_back({table, make_bags(batch.lists), {batch.pooling, {}, needs_gradient}});
        if (has_weights) parts.back().options.weights = copy_to_device(batch.weights);
        gradients.push_back(copy_to_device(batch.gradient));
      }
      const Found found = step < 8 ? cluster.pool(parts) : cluster.pool(cluster.plan(parts));
      cluster.step(found, gradients);
      for (int i = 0; i < found.size(); ++i) {
        std::optional<Floats> weight_gradients;
        if (needs_gradient)
          weight_gradients = to_floats(cluster.gradient_of_weights(found, i, gradients[i]));
        batches[i].check_and_push(references[i], tables[i], to_floats(found.values(i)),
                                  weight_gradients);
        references[i].step();
        ASSERT_TRUE(is_close(read_all_rows(tables[i]), references[i].get_weights(), 1e-4)) << step;
      }
      cluster.push(found, gradients);
      cluster.discard_pushes();
    }
    const auto bits =
        to_bits(to_floats(tables.back().pool(make_bags({{1, 2, 3}, {5, 9, 5}})).values()));
    if (expected_bits.empty()) expected_bits = bits;
    EXPECT_EQ(bits, expected_bits);
  });
}

TEST_P(ClusterPooling, PoolWritesColumnSlicesAndStepSumsPushesOfAllWorkers) {
  run_with_two_workers([](Cluster& cluster) {
    const Table wide_table = cluster.table(make_sgd_table_options(2, 2, "wide"));
    const Table narrow_table = cluster.table(make_sgd_table_options(2, 1, "narrow"));
    const Tensor combined_matrix = copy_to_device(Floats{1, 2, 3, 4, 5, 6}).reshape({2, 3});
    const auto slice_columns = [&](std::int64_t first, std::int64_t end) {
      return combined_matrix.transpose(0, 1).slice(first, end).transpose(0, 1);
    };
    const std::vector<TableBags> parts{{wide_table, make_bags({{0}, {0, 1}})},
                                       {narrow_table, make_bags({{1, 1}, {}})}};
    const Found found = cluster.pool(parts);
    for (int push = 0; push < 2; ++push)
      cluster.push(found, {slice_columns(0, 2), slice_columns(2, 3)});
    cluster.step();
    cluster.pool({{wide_table, parts[0].bags, {.out = slice_columns(0, 2)}},
                  {narrow_table, parts[1].bags, {.out = slice_columns(2, 3)}}});
    EXPECT_EQ(to_floats(combined_matrix), (Floats{-20, -28, -48, -36, -48, 0}));
  });
}

TEST_P(ClusterPooling, StepSendsEachDistinctRowOnce) {
  run_cluster({1, 1}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(10, 16));
    const auto measure_sent_bytes = [&](const IdLists& lists) {
      const std::int64_t before = cluster.traffic(1).bytes_sent;
      cluster.step(table.pool(make_bags(lists)), copy_to_device(Floats(16 * lists.size(), 1)));
      return cluster.traffic(1).bytes_sent - before;
    };
    EXPECT_EQ(measure_sent_bytes(IdLists(500, {3, 7, 3})), measure_sent_bytes({{7, 3}}));
  });
}

TEST_P(ClusterPooling, PlannedPoolSeesEarlierStepsButNotLaterInputWrites) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = create_table_with_weights(cluster, {1, 2});
    const RaggedTensor batch = make_bags({{0, 1}});
    const Tensor weights = copy_to_device(Floats{10, 100});
    Workspace workspace(1);
    const auto make_plan = [&] {
      return cluster.plan({{table, batch, {.weights = weights}}},
                          {.workspace = get_device().is_cpu() ? &workspace : nullptr});
    };
    auto plan_future =
        std::async(get_device().is_cpu() ? std::launch::async : std::launch::deferred, make_plan);
    cluster.step(table.pool(make_bags({{0}})), copy_to_device(Floats{-2}));
    const Plan plan = plan_future.get();
    batch.values().copy_from(Ids{1, 1});
    weights.copy_from(Floats{0, 0});
    EXPECT_EQ(to_floats(cluster.pool(plan).values()), Floats{230});
    EXPECT_THAT(get_error_message([&] { Cluster::local().pool(plan); }),
                HasSubstr("another cluster"));
  });
}

TEST_P(ClusterPooling, InvalidBagsThrowOnOneWorkerWhileOthersFinish) {
  const auto program = [](Cluster& cluster) {
    const Table table = create_table_with_weights(cluster, {1, 2});
    const RaggedTensor valid_bags = make_bags({{0, 1}});
    const std::vector<std::pair<TableBags, std::string>> cases{
        {{table, make_bags({{0}, {1, 2}})}, "id 2 at position 2"},
        {{table, RaggedTensor::parse("[[[0]]]", {}, get_device())}, "2 axes"},
        {{table, RaggedTensor::parse("[[0.5]]", {}, get_device())}, "int32 or int64"},
        {{table, valid_bags, {.weights = copy_to_device(Floats{1})}}, "weights must be 2 elements"},
        {{table, valid_bags, {.out = copy_to_device(Floats(2))}}, "shape (1, 1)"}};
    for (const auto& [part, expected_message] : cases) {
      const auto is_expected_error = AllOf(HasSubstr("table 'items'"), HasSubstr(expected_message));
      EXPECT_THAT(get_error_message([&, part = part] { cluster.plan({part}); }), is_expected_error);
      if (cluster.rank() > 0) {
        EXPECT_EQ(to_floats(table.pool(valid_bags).values()), Floats{3});
        continue;
      }
      // A GPU may throw the error at the next call that waits.
      EXPECT_THAT(get_error_message([&, part = part] {
                    cluster.step(cluster.pool({part}), copy_to_device(Floats{1, 1}));
                  }),
                  is_expected_error);
    }
    EXPECT_EQ(read_all_rows(table), (Floats{1, 2}));
  };
  run_cluster({1, 0}, program);
  run_cluster({2, 2}, program);
}

}  // namespace
}  // namespace gradshard
