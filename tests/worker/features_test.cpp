// Lookups of concatenated features.

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

class ClusterFeatures : public ClusterTest {
 protected:
  /// The first two features share a table. Row `r` of a table is filled with `r`.
  static std::vector<Feature> create_features(Cluster& cluster) {
    const Table narrow = cluster.table(make_sgd_table_options(4, 1, "narrow"));
    const Table wide = cluster.table(make_sgd_table_options(4, 2, "wide"));
    narrow.assign_all(Floats{0, 1, 2, 3});
    wide.assign_all(Floats{0, 0, 1, 1, 2, 2, 3, 3});
    return {{narrow}, {narrow}, {wide, Pooling::mean}};
  }

  /// The inputs are [[1 3] [2]] and [[] [3]]. The last two features read the first input.
  static FeatureBatch make_batch(const Ids& boundaries = {2, 1, 0, 1},
                                 BagLayout layout = BagLayout::lengths) {
    return {.ids = make_ids({1, 3, 2, 3}),
            .boundaries = make_ids(boundaries),
            .layout = layout,
            .input_count = 2,
            .input_indices = kInputIndices};
  }

  static constexpr std::array kInputIndices{1, 0, 0};
  static constexpr std::array<std::int64_t, 2> kIdCounts{3, 1};
};
INSTANTIATE_ON_TRANSPORTS(ClusterFeatures, kCpuAndGpu, threads);

TEST_P(ClusterFeatures, EachLayoutPoolsIntoOneMatrix) {
  run_with_one_worker([](Cluster& cluster) {
    const auto features = create_features(cluster);
    for (FeatureBatch batch : {make_batch(), make_batch({0, 2, 3, 3}, BagLayout::offsets),
                               make_batch({0, 2, 3, 3, 4}, BagLayout::splits)}) {
      for (const auto id_counts : {std::span<const std::int64_t>(), {kIdCounts}}) {
        batch.id_counts = id_counts;
        const Found found = cluster.pool_features(features, batch);
        EXPECT_EQ(found.size(), 1);
        EXPECT_EQ(found.values().shape(), Shape({2, 4}));
        EXPECT_EQ(found.values().to_vector<float>(), Floats({0, 4, 2, 2, 3, 2, 2, 2}));
      }
    }
  });
}

TEST_P(ClusterFeatures, OneGradientReachesTablesAndWeights) {
  run_with_one_worker([](Cluster& cluster) {
    const auto features = create_features(cluster);
    FeatureBatch batch = make_batch();
    batch.weights = copy_to_device(Floats{2, 1, 1, 1});
    const Found found = cluster.pool_features(features, batch, {.weights_need_gradient = true});
    const Tensor gradient = make_matrix({1, 2, 4, 8, 16, 32, 64, 128}, 4);
    EXPECT_EQ(cluster.gradient_of_weights(found, 0, gradient).to_vector<float>(),
              Floats({2 + 6, 3 * (2 + 6), 2 * (32 + 192), 3 * 16}));
    cluster.step(found, gradient);
    EXPECT_EQ(read_all_rows(features[0].table), Floats({0, 1 - 4, 2 - 32, 3 - 2 - 16}));
    EXPECT_EQ(read_all_rows(features[2].table), Floats({0, 0, -3, -7, -62, -126, 1, -1}));
  });
}

TEST_P(ClusterFeatures, PushCoversOnlySelectedFeatures) {
  run_with_one_worker([](Cluster& cluster) {
    const auto features = create_features(cluster);
    const Found found = cluster.lookup_features(features, make_batch());
    EXPECT_EQ(found.values(0).to_vector<float>(), Floats({3}));
    EXPECT_EQ(found.values(2).to_vector<float>(), Floats({1, 1, 3, 3, 2, 2}));
    cluster.step(select_features(found, std::array{1}), copy_to_device(Floats{1, 2, 4}));
    EXPECT_EQ(read_all_rows(features[0].table), Floats({0, 0, -2, 1}));
  });
}

// A local GPU reports the error from the step, and every other cluster from the lookup.
TEST_P(ClusterFeatures, InvalidBagsChangeNoTable) {
  run_with_one_worker([](Cluster& cluster) {
    const auto features = create_features(cluster);
    const std::vector<std::pair<FeatureBatch, std::string>> cases{
        {make_batch({4, -1, 0, 1}), "bag 1 a length of -1"},
        {make_batch({4, 4, 0, 1}), "input 0 a total of 8 ids"},
        {make_batch({2, 1, 0, 0}), "input 1 a total of 0 ids"},
        {make_batch({0, 3, 2, 3}, BagLayout::offsets), "bag 1 a length of -1"},
        {make_batch({1, 2, 3, 3}, BagLayout::offsets), "must start with 0, not 1"},
        {make_batch({2, 1, 1}), "equally many bags"}};
    for (auto [batch, message] : cases) {
      batch.id_counts = kIdCounts;
      const auto run_step = [&] {
        cluster.step(cluster.pool_features(features, batch), make_matrix(Floats(8, 1), 4));
      };
      EXPECT_THAT(get_error_message(run_step), testing::HasSubstr(message));
    }
    cluster.step();
    EXPECT_EQ(read_all_rows(features[0].table), Floats({0, 1, 2, 3}));
  });
}

}  // namespace
}  // namespace gradshard
