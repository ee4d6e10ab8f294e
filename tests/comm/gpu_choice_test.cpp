#include "comm/gpu_choice.h"

#include "tests/support/device_fixture.h"

namespace gradshard::detail {
namespace {

using enum GpuTransport;

/// Returns one rank for each of `gpus`, with NCCL and without CUDA-aware MPI.
std::vector<GpuCapabilities> make_ranks_on_gpus(const std::vector<char>& gpus) {
  std::vector<GpuCapabilities> ranks;
  ranks.reserve(gpus.size());
  for (const char gpu : gpus)
    ranks.push_back({.gpu_uuid = {gpu}, .has_gpu = true, .nccl_version = 22809});
  return ranks;
}

TEST(GpuChoice, AutomaticSelectsNcclOnlyWhenEveryRankHasNcclAndADistinctGpu) {
  EXPECT_EQ(choose_gpu_transport(automatic, make_ranks_on_gpus({1, 2, 3})).transport, nccl);

  auto ranks = make_ranks_on_gpus({1, 2, 1});
  EXPECT_EQ(choose_gpu_transport(automatic, ranks).transport, pinned);
  EXPECT_THAT(choose_gpu_transport(automatic, ranks).reason, HasSubstr("ranks 0 and 2 share"));
  for (GpuCapabilities& rank : ranks) rank.has_cuda_aware_mpi = true;
  EXPECT_EQ(choose_gpu_transport(automatic, ranks).transport, cuda_aware_mpi);

  for (const auto& [capabilities, reason] : std::vector<std::pair<GpuCapabilities, std::string>>{
           {{.nccl_version = 22809}, "rank 1 has no GPU"},
           {{.has_gpu = true}, "rank 1 has no NCCL"},
           {{.has_gpu = true, .nccl_version = 23001}, "2.28.9 on rank 0 and 2.30.1 on rank 1"},
           {{.has_gpu = true, .nccl_version = 22809, .has_nccl_failed = true},
            "connect on rank 1"}}) {
    ranks = make_ranks_on_gpus({1, 2});
    ranks[1] = capabilities;
    EXPECT_EQ(choose_gpu_transport(automatic, ranks).transport, pinned);
    EXPECT_THAT(choose_gpu_transport(automatic, ranks).reason, HasSubstr(reason));
    EXPECT_THAT(get_error_message<DeviceError>([&] { choose_gpu_transport(nccl, ranks); }),
                HasSubstr(reason));
  }
}

TEST(GpuChoice, NcclIsACandidateOnlyWhenItCanBeSelected) {
  EXPECT_TRUE(is_nccl_candidate(automatic, make_ranks_on_gpus({1, 2})));
  EXPECT_TRUE(is_nccl_candidate(nccl, make_ranks_on_gpus({1, 1})));
  EXPECT_FALSE(is_nccl_candidate(automatic, make_ranks_on_gpus({1, 1})));
  EXPECT_FALSE(is_nccl_candidate(pinned, make_ranks_on_gpus({1, 2})));
  EXPECT_FALSE(is_nccl_candidate(automatic, std::vector<GpuCapabilities>(1)));
}

TEST(GpuChoice, RequestedTransportOverridesAutomaticSelection) {
  EXPECT_EQ(choose_gpu_transport(nccl, make_ranks_on_gpus({1, 1})).transport, nccl);
  EXPECT_EQ(choose_gpu_transport(pinned, make_ranks_on_gpus({1, 2})).transport, pinned);
  EXPECT_THROW(choose_gpu_transport(cuda_aware_mpi, make_ranks_on_gpus({1})), DeviceError);
  EXPECT_THROW(Cluster::local({.gpu_transport = nccl}), InvalidArgument);

  const ScopedEnvironmentVariable forced("GRADSHARD_GPU_TRANSPORT", "pinned");
  EXPECT_EQ(get_requested_gpu_transport(automatic), pinned);
  EXPECT_EQ(get_requested_gpu_transport(nccl), nccl);
  const ScopedEnvironmentVariable misspelt("GRADSHARD_GPU_TRANSPORT", "ncl");
  EXPECT_THAT(get_error_message([] { get_requested_gpu_transport(automatic); }),
              HasSubstr("'ncl'"));
}

}  // namespace
}  // namespace gradshard::detail
