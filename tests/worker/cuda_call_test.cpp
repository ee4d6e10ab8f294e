// Counts the launches and waits of a step, and the GPUs on which it creates a context.

#include <thread>

#include "tests/support/cluster_fixture.h"
#include "tests/worker/cuda_call_counter.h"

namespace gradshard {
namespace {

class ClusterCudaCalls : public ClusterTest {
 protected:
  /// Counts the CUDA calls of one `step`, after the memory pools have warmed up.
  static CudaCallCounts count_calls(const std::function<void()>& step) {
    for (int warm_up_index = 0; warm_up_index < 3; ++warm_up_index) step();
    consume_cuda_call_counts();
    step();
    return consume_cuda_call_counts();
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterCudaCalls, kGpuOnly, threads, mpi);

TEST_P(ClusterCudaCalls, SmallLocalStepUsesFiveLaunchesAndOneWait) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(1 << 22, 64));
  Random random(1);
  const Tensor ids = make_ids(random.draw_skewed_ids(1024, table.rows()));
  const Tensor gradients = copy_to_device(random.draw_floats(ids.numel() * table.dim()));
  const auto counts = count_calls([&] { cluster.step(table.lookup(ids), gradients); });
  EXPECT_EQ(counts.launch_count, 5);
  EXPECT_EQ(counts.wait_count, 1);
  const auto async_counts = count_calls([&] { cluster.step_async(table.lookup(ids), gradients); });
  EXPECT_EQ(async_counts.launch_count, 4);
  EXPECT_EQ(async_counts.wait_count, 0);
}

TEST_P(ClusterCudaCalls, HalfPrecisionMeanPoolingAndWireAddNoLaunch) {
  Cluster cluster = Cluster::local();
  TableOptions options = make_sgd_table_options(100, 8);
  options.wire = DType::bfloat16;
  const Table table = cluster.table(options);
  const RaggedTensor bags({copy_to_device(std::vector{0, 2, 5})}, make_ids({1, 2, 3, 2, 1}));
  const Tensor gradients = copy_to_device(Floats(16, 1)).to(DType::bfloat16);
  PoolOptions pool_options{.pooling = Pooling::mean, .dtype = DType::float16};
  const auto step = [&] { cluster.step_async(table.pool(bags, pool_options), gradients); };
  EXPECT_EQ(count_calls(step).launch_count, 4);
  pool_options.weights = copy_to_device(Floats{1, 2, 3, 4, 5});
  EXPECT_EQ(count_calls(step).launch_count, 5);  // The lookup keeps a copy of the weights.
}

TEST_P(ClusterCudaCalls, WeightedFeaturesNeverWait) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(10, 2));
  const std::vector<std::int64_t> id_counts{3, 1};
  const FeatureBatch batch{.ids = make_ids({1, 2, 3, 2}),
                           .boundaries = make_ids({2, 1, 0, 1}),
                           .weights = copy_to_device(Floats{1, 2, 3, 4}),
                           .input_count = 2,
                           .id_counts = id_counts};
  const Tensor gradient = make_matrix(Floats(8, 1), 4);
  const auto counts = count_calls([&] {
    const Found found = cluster.pool_features({Feature{table}, Feature{table, Pooling::mean}},
                                              batch, {.weights_need_gradient = true});
    cluster.gradient_of_weights(found, 0, gradient);
    cluster.push(found, {gradient});
    cluster.step_async();
  });
  EXPECT_EQ(counts.wait_count, 0);
}

TEST_P(ClusterCudaCalls, LookupsStopPlanningWhenPushesStop) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(10));
  const Tensor ids = make_ids({1, 2});
  for (int step = 0; step < 3; ++step)
    cluster.step(table.lookup(ids), copy_to_device(Floats{1, 1}));
  EXPECT_EQ(count_calls([&] { table.lookup(ids); }).launch_count, 1);
}

using ClusterNcclCudaCalls = ClusterCudaCalls;
INSTANTIATE_ON_TRANSPORTS(ClusterNcclCudaCalls, kGpuOnly, mpi);

TEST_P(ClusterNcclCudaCalls, StepWaitsThreeTimesForAnyTableCount) {
  const auto program = [](Cluster& cluster) {
    const Tensor ids = make_ids({0, 1, 2, 3, 4, 5, 5});
    std::vector<TableIds> lookups;
    for (const std::size_t table_count : {1, 26}) {
      while (lookups.size() < table_count)
        lookups.push_back(
            {cluster.table(make_sgd_table_options(6, 4, std::to_string(lookups.size()))), ids});
      const std::vector gradients(table_count, copy_to_device(Floats(28, 1)));
      const auto counts = count_calls([&] { cluster.step(cluster.lookup(lookups), gradients); });
      EXPECT_EQ(counts.wait_count, 3) << table_count << " tables";
    }
    EXPECT_EQ(read_rows(lookups.back().table, {5}), Floats(4, -4 * 2 * cluster.workers()));

    // Merging several gradients of one table needs one more plan, which all such tables share.
    lookups.append_range(std::vector(lookups));
    const std::vector gradients(lookups.size(), copy_to_device(Floats(28, 1)));
    EXPECT_EQ(count_calls([&] { cluster.step(cluster.lookup(lookups), gradients); }).wait_count, 4);
  };
  for (const RankCounts& ranks : {RankCounts{2, 0}, {2, 1}})
    run_cluster(ranks, program, {.gpu_transport = GpuTransport::nccl});
}

using CudaContexts = ClusterTest;
INSTANTIATE_ON_DEVICES(CudaContexts, kGpuOnly);

TEST_P(CudaContexts, TableOnGpu1CreatesNoContextOnGpu0) {
  if (cuda_device_count() < 2) GTEST_SKIP() << "requires two GPUs";
  replace_driver_contexts();
  consume_cuda_call_counts();
  Cluster::run_threads(2, {.servers = 1}, [](Cluster& cluster) {
    if (!cluster.is_worker()) return set_cuda_device(1), void(cluster.serve());
    TableOptions options{.name = "items", .rows = 4, .dim = 1, .device = Device::cuda(1)};
    const Table table = cluster.table(options);
    Found found = table.lookup(Tensor(Ids{1, 2}).to(Device::cuda(1)));
    cluster.step(found, Floats{1, 1});
    std::jthread([released = std::move(found)] {}).join();
  });
  EXPECT_EQ(consume_cuda_call_counts().context_mask, 0b10);
}

}  // namespace
}  // namespace gradshard
