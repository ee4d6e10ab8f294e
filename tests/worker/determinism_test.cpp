

#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

class ClusterDeterminism : public ClusterTest {
 protected:
  using Bits = std::vector<std::uint32_t>;

  struct TrainingConfig {
    std::int64_t row_count = 300;
    std::int64_t dim = 19;
    std::int64_t batch_size = 700;
    bool is_fused = false;
  };

  /// Trains one table per optimizer, on gradients that depend on the weights.
  static Bits train_all_optimizers(Cluster& cluster, const TrainingConfig& config) {
    Bits bits;
    Random random(cluster.rank());
    for (const Optimizer& optimizer : make_all_optimizers()) {
      const Table table = cluster.table({.name = std::to_string(optimizer.index()),
                                         .rows = config.row_count,
                                         .dim = config.dim,
                                         .optimizer = optimizer,
                                         .weight_decay = 0.01,
                                         .clip_norm = 20,
                                         .device = get_device()});
      const Tensor ids = make_ids(random.draw_skewed_ids(config.batch_size, config.row_count));
      const Floats noise = random.draw_floats(config.batch_size * config.dim);
      for (const Reduction reduction : {Reduction::sum, Reduction::mean}) {
        const Found found = table.lookup(ids);
        Floats gradients = to_floats(found.values());
        for (std::size_t i = 0; i < noise.size(); ++i) gradients[i] += noise[i];
        if (config.is_fused) {
          cluster.step(found, copy_to_device(gradients), {.reduction = reduction});
        } else {
          table.push(found, copy_to_device(gradients));
          cluster.step({.reduction = reduction});
        }
      }
      const Bits weights = to_bits(read_all_rows(table));
      bits.insert(bits.end(), weights.begin(), weights.end());
    }
    return bits;
  }

  /// Always uses threads, so that the tests also compare transports.
  static Bits compute_expected_bits(int worker_count, const TrainingConfig& config) {
    Bits bits;
    Cluster::run_threads(worker_count, {.threads = 1}, [&](Cluster& cluster) {
      Bits local_bits = train_all_optimizers(cluster, config);
      if (cluster.rank() == 0) bits = std::move(local_bits);
    });
    return bits;
  }

  static void expect_bits(const Bits& expected, const RankCounts& ranks,
                          const TrainingConfig& config, const ClusterOptions& options = {}) {
    run_cluster(
        ranks,
        [&](Cluster& cluster) { EXPECT_TRUE(train_all_optimizers(cluster, config) == expected); },
        options);
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterDeterminism, kCpuAndGpu, threads, mpi, service);
INSTANTIATE_ON_SOCKETS(ClusterDeterminism);

// With three workers the order of a sum matters.
TEST_P(ClusterDeterminism, TrainingIsBitwiseIdenticalOnAnyServerCount) {
  for (const int worker_count : {1, 2, 3}) {
    const Bits expected = compute_expected_bits(worker_count, {});
    for (const int server_count : {0, 1, 2, 3}) {
      expect_bits(expected, {worker_count, server_count}, {});
      expect_bits(expected, {worker_count, server_count}, {.is_fused = true});
    }
  }
}

TEST_P(ClusterDeterminism, TrainingIsBitwiseIdenticalForAnyChunkSize) {
  const Bits expected = compute_expected_bits(2, {});
  for (const std::int64_t piece_bytes : {1, 200, 5000}) {
    expect_bits(expected, {2, 0}, {}, {.piece_bytes = piece_bytes});
    expect_bits(expected, {2, 2}, {.is_fused = true}, {.piece_bytes = piece_bytes});
  }
}

TEST_P(ClusterDeterminism, StepSumsWorkersInRankOrder) {
  run_cluster({3, 2}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    table.push(make_selected_rows({0}, {Floats{1e8, -1e8, 1}[cluster.rank()]}, 1));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), Floats{-1});  // Unless 1 is added last, rounding drops it.
  });
}

using ClusterNccl = ClusterDeterminism;
INSTANTIATE_ON_TRANSPORTS(ClusterNccl, kGpuOnly, mpi);

TEST_P(ClusterNccl, TrainingIsBitwiseIdenticalOverNcclAndPinnedMemory) {
  for (const RankCounts& ranks : {RankCounts{1, 0}, {2, 0}, {3, 0}, {1, 1}, {2, 1}}) {
    const Bits expected = compute_expected_bits(ranks.worker_count, {});
    for (const GpuTransport transport : {GpuTransport::nccl, GpuTransport::pinned}) {
      const auto program = [&](Cluster& cluster) {
        EXPECT_TRUE(train_all_optimizers(cluster, {}) == expected);
        EXPECT_EQ(cluster.gpu_transport(), transport);

        // A single rank sends to itself here, and host memory is staged on the GPU.
        const Table table = cluster.table(make_sgd_table_options(3));
        table.assign_all(Floats{1, 2, 3});
        EXPECT_EQ(to_floats(table.lookup(Ids{2, 0}).values()), (Floats{3, 1}));
      };
      run_cluster(ranks, program, {.gpu_transport = transport});
    }
  }
}

using CpuDeterminism = ClusterDeterminism;
INSTANTIATE_ON_DEVICES(CpuDeterminism, kCpuOnly);

// The larger batch is split between threads, and selects the sequential scan on one thread.
TEST_P(CpuDeterminism, TrainingIsBitwiseIdenticalOnAnyThreadCountAndInstructionSet) {
  for (TrainingConfig config :
       {TrainingConfig{.batch_size = 8000}, {.row_count = 3000, .dim = 64, .batch_size = 33'000}}) {
    const Bits expected = compute_expected_bits(1, config);
    config.is_fused = true;
    for (const char* instruction_set : {"baseline", "avx2", "avx512"}) {
      const ScopedEnvironmentVariable isa_limit("GRADSHARD_ISA", instruction_set);
      expect_bits(expected, {1, 0}, config, {.threads = 1});
    }
    expect_bits(expected, {1, 0}, config, {.threads = 3});
    expect_bits(expected, {1, 2}, config, {.threads = 2});
    expect_bits(expected, {1, 2}, config, {.threads = 1});
  }
}

}  // namespace
}  // namespace gradshard
