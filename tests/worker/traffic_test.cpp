#include <numeric>

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

class ClusterTraffic : public ClusterTest {
 protected:
  /// Returns the bytes that a lookup and a step exchange with each dedicated server.
  static std::vector<std::int64_t> measure_bytes(Cluster& cluster, const Table& table,
                                                 const Ids& ids) {
    const auto get_total_bytes = [&](int shard) {
      const Traffic traffic = cluster.traffic(cluster.workers() + shard);
      return traffic.bytes_sent + traffic.bytes_received;
    };
    std::vector<std::int64_t> bytes(cluster.shards());
    for (int shard = 0; shard < cluster.shards(); ++shard) bytes[shard] = -get_total_bytes(shard);
    cluster.step(table.lookup(make_ids(ids)), copy_to_device(Floats(ids.size() * table.dim(), 1)));
    for (int shard = 0; shard < cluster.shards(); ++shard) bytes[shard] += get_total_bytes(shard);
    return bytes;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterTraffic, kCpuAndGpu, threads, mpi);

TEST_P(ClusterTraffic, TrafficDependsOnDistinctRowsNotDuplicatesOrRowCount) {
  run_cluster({1, 1}, [](Cluster& cluster) {
    const Table small_table = cluster.table(make_sgd_table_options(10, 16, "low"));
    const Table large_table = cluster.table(make_sgd_table_options(10'000'000, 16, "high"));
    const std::int64_t empty_step_bytes = measure_bytes(cluster, small_table, {})[0];
    const std::int64_t one_row_bytes = measure_bytes(cluster, small_table, {7})[0];
    EXPECT_EQ(empty_step_bytes, 128);
    EXPECT_EQ(one_row_bytes - empty_step_bytes, 2 * (8 + 16 * 4));
    EXPECT_EQ(measure_bytes(cluster, small_table, Ids(1000, 7))[0], one_row_bytes);
    EXPECT_EQ(measure_bytes(cluster, large_table, Ids(1000, 9'999'999))[0], one_row_bytes);
  });
}

// The cost model of docs/performance.md.
TEST_P(ClusterTraffic, TrafficMatchesCostModel) {
  constexpr std::int64_t kDistinctIdCount = 100;
  constexpr std::int64_t kDim = 5;
  for (const auto& [worker_count, shard_count] :
       {std::pair{1, 1}, {3, 2}, {1, 5}, {3, 3}, {5, 1}}) {
    run_cluster({worker_count, shard_count}, [](Cluster& cluster) {
      const Table table = cluster.table(make_sgd_table_options(1000, kDim));
      Ids ids(3 * kDistinctIdCount);
      for (std::int64_t i = 0; i < std::ssize(ids); ++i)
        ids[i] = i % kDistinctIdCount * 7 + cluster.rank();
      const std::vector<std::int64_t> bytes = measure_bytes(cluster, table, ids);
      EXPECT_EQ(std::reduce(bytes.begin(), bytes.end()),
                2 * kDistinctIdCount * (8 + 4 * kDim) + 128L * cluster.shards());
    });
  }
}

TEST_P(ClusterTraffic, TrafficIsBalancedForConsecutiveAndStridedIds) {
  run_cluster({1, 4}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1'000'000'000));
    for (const std::int64_t stride : {1, 4}) {
      Ids ids(1000);
      for (std::int64_t i = 0; i < 1000; ++i) ids[i] = i * stride;
      const std::vector<std::int64_t> bytes = measure_bytes(cluster, table, ids);
      const std::int64_t mean_bytes = std::reduce(bytes.begin(), bytes.end()) / 4;
      EXPECT_THAT(bytes, testing::Each(AllOf(testing::Gt(mean_bytes * 4 / 5),
                                             testing::Lt(mean_bytes * 6 / 5))));
    }
  });
}

}  // namespace
}  // namespace gradshard
