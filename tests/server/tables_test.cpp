#include <algorithm>
#include <cmath>
#include <set>

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

class ClusterTables : public ClusterTest {
 protected:
  static Floats get_initial_weights(const Initializer& init, const std::string& name = "items",
                                    std::uint64_t seed = 0, std::int64_t row_count = 2000) {
    Cluster cluster = Cluster::local();
    return read_all_rows(cluster.table({.name = name,
                                        .rows = row_count,
                                        .dim = 50,
                                        .init = init,
                                        .seed = seed,
                                        .device = get_device()}));
  }

  static double compute_moment(const Floats& values, double center, int power) {
    double sum = 0;
    for (const float value : values) sum += std::pow(value - center, power);
    return sum / static_cast<double>(values.size());
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterTables, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterTables, InitialWeightsFollowRequestedDistribution) {
  EXPECT_THAT(get_initial_weights(Zeros{}), testing::Each(0));

  const Floats uniform = get_initial_weights(Uniform{-1, 3});
  EXPECT_GE(std::ranges::min(uniform), -1);
  EXPECT_LE(std::ranges::max(uniform), 3);
  EXPECT_NEAR(compute_moment(uniform, 0, 1), 1, 0.02);
  EXPECT_NEAR(compute_moment(uniform, 1, 2), 16.0 / 12, 0.02);

  const Floats normal = get_initial_weights(Normal{5, 2});
  EXPECT_NEAR(compute_moment(normal, 0, 1), 5, 0.03);
  EXPECT_NEAR(compute_moment(normal, 5, 2), 4, 0.08);
  EXPECT_NEAR(compute_moment(normal, 5, 4), 3 * 16, 2);
}

TEST_P(ClusterTables, InitialWeightsDependOnlyOnSeedAndName) {
  const Floats weights = get_initial_weights(Normal{}, "a", 1, 10);
  EXPECT_NE(weights, get_initial_weights(Normal{}, "b", 1, 10));
  EXPECT_NE(weights, get_initial_weights(Normal{}, "a", 2, 10));
  run_with_two_workers([&](Cluster& cluster) {
    const Table larger_table =
        cluster.table({.name = "a", .rows = 77, .dim = 50, .seed = 1, .device = get_device()});
    EXPECT_EQ(read_rows(larger_table, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9}), weights);
  });
}

TEST_P(ClusterTables, CreateNamesInvalidOptionAndKeepsClusterUsable) {
  const std::vector<std::pair<TableOptions, std::string>> cases{
      {{.name = "", .rows = 1, .dim = 1}, "name"},
      {{.name = "\xff", .rows = 1, .dim = 1}, "UTF-8"},
      {{.name = "t", .rows = 0, .dim = 1}, "rows"},
      {{.name = "t", .rows = INT64_MAX, .dim = 1}, "rows"},
      {{.name = "t", .rows = 1, .dim = -1}, "dim"},
      {{.name = "t", .rows = 1, .dim = 1, .optimizer = Sgd{-1}}, "lr"},
      {{.name = "t", .rows = 1, .dim = 1, .optimizer = Adagrad{.eps = NAN}}, "eps"},
      {{.name = "t", .rows = 1, .dim = 1, .optimizer = Adam{.beta2 = 1}}, "beta2"},
      {{.name = "t", .rows = 1, .dim = 1, .optimizer = Ftrl{.lr = 0}}, "lr"},
      {{.name = "t", .rows = 1, .dim = 1, .init = Uniform{1, 0}}, "high"},
      {{.name = "t", .rows = 1, .dim = 1, .init = Uniform{-3e38, 3e38}}, "low"},
      {{.name = "t", .rows = 1, .dim = 1, .init = Normal{0, 3e38}}, "stddev"},
      {{.name = "t", .rows = 1, .dim = 1, .weight_decay = -1}, "weight_decay"},
      {{.name = "t", .rows = 1, .dim = 1, .clip_norm = 0}, "clip_norm"},
      {{.name = "t", .rows = 1, .dim = 1, .padding_id = 1}, "padding_id"}};
  run_cluster({2, 1}, [&](Cluster& cluster) {
    for (const auto& invalid_case : cases) {
      EXPECT_THAT(get_error_message([&] { cluster.table(invalid_case.first); }),
                  HasSubstr(invalid_case.second));
    }
    const Table table = cluster.table(make_sgd_table_options(1));
    EXPECT_THAT(get_error_message([&] { table.set_learning_rate(NAN); }), HasSubstr("lr"));
    EXPECT_EQ(table.learning_rate(), 1);
  });
}

TEST_P(ClusterTables, CreateThrowsOutOfMemoryOnEveryWorkerWhenTableIsTooLarge) {
  run_with_two_workers([](Cluster& cluster) {
    EXPECT_THAT(get_error_message<OutOfMemory>(
                    [&] { cluster.table(make_sgd_table_options(1LL << 40, 1024, "huge")); }),
                AllOf(HasSubstr("'huge'"), HasSubstr("bytes")));
    EXPECT_EQ(read_all_rows(cluster.table(make_sgd_table_options(2))), (Floats{0, 0}));
  });
}

TEST_P(ClusterTables, ExistingTableIsFoundByName) {
  const std::string name = "caf\xc3\xa9 \"{0}\" %s\n";
  run_with_two_workers([&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(2, 1, name)).assign_all(copy_to_device(Floats{1, 2}));
    EXPECT_EQ(read_all_rows(cluster.table(make_sgd_table_options(2, 1, name))), (Floats{1, 2}));
    EXPECT_THAT(get_error_message([&] { cluster.table(make_sgd_table_options(3, 1, name)); }),
                HasSubstr(name));
    EXPECT_THAT(get_error_message([&] { cluster.find_table("absent"); }), HasSubstr("'absent'"));
    EXPECT_EQ(read_all_rows(cluster.find_table(name)), (Floats{1, 2}));
  });
}

TEST_P(ClusterTables, StepSucceedsWithFewerRowsThanShards) {
  run_cluster({1, 3}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    table.push(make_selected_rows({1, 0, 1, 1, 0}, {1, 2, 3, 4, 5}, 2));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{-7, -8}));
  });
}

// The row starts at element 2^31. Zeros use no host memory until they are written.
TEST_P(ClusterTables, StepSucceedsWhenElementCountExceedsInt32) {
  run_cluster({1, 0}, [](Cluster& cluster) {
    constexpr std::int32_t kId = 16'777'216;
    const Table table = cluster.table(make_sgd_table_options(kId + 2, 128));
    cluster.step(table.lookup(copy_to_device(std::vector{kId})), copy_to_device(Floats(128, 1)));
    EXPECT_THAT(read_rows(table, {kId}), testing::Each(-1));
    EXPECT_THAT(read_rows(table, {0, 1, kId - 1, kId + 1}), testing::Each(0));
  });
}

}  // namespace
}  // namespace gradshard
