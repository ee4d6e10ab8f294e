#include "tests/support/device_fixture.h"
#include "tests/support/programs.h"

namespace gradshard {
namespace {

using testing::Not;

class NcclFallback : public DeviceTest {
 protected:
  void SetUp() override {
    DeviceTest::SetUp();
    if (!IsSkipped() && cuda_device_count() < 2) GTEST_SKIP() << "this test requires two GPUs";
  }

  /// Runs two ranks with the fake NCCL. Rank 1 also has the environment `variables`.
  static CommandResult run_job(const std::string& variables) {
    const std::string environment =
        "env GRADSHARD_LOG=info GRADSHARD_NCCL_LIBRARY=libfake_nccl.so ";
    return run_command(make_mpirun_command(1) + environment + get_program_path("gpu_job") +
                       " : -np 1 " + environment + variables + " " + get_program_path("gpu_job"));
  }

  static void expect_fallback(const CommandResult& job, const std::string& reason) {
    EXPECT_EQ(job.status, 0);
    EXPECT_THAT(job.output,
                AllOf(testing::ContainsRegex("transport is (pinned|cuda_aware_mpi): " + reason),
                      HasSubstr("the weights are -2, -4")));
  }
};
INSTANTIATE_ON_DEVICES(NcclFallback, kGpuOnly);

TEST_P(NcclFallback, SelectsAnotherTransportWhenVersionsDiffer) {
  expect_fallback(run_job("FAKE_NCCL_VERSION=23001"),
                  "NCCL's version is 2.28.9 on rank 0 and 2.30.1 on rank 1");
}

TEST_P(NcclFallback, SelectsAnotherTransportWhenOneRankFailsAndTheOtherHangs) {
  const CommandResult job = run_job("FAKE_NCCL_HANGS=1");
  expect_fallback(job, "NCCL failed to connect on rank 0");
  EXPECT_THAT(job.output, AllOf(HasSubstr("no peer access"), HasSubstr("within 3 s")));
}

TEST_P(NcclFallback, JobFailsWhenRequestedNcclCannotConnect) {
  const ScopedEnvironmentVariable transport("GRADSHARD_GPU_TRANSPORT", "nccl");
  const CommandResult job = run_job("");
  EXPECT_EQ(job.status, 1);
  EXPECT_THAT(job.output, AllOf(HasSubstr("no peer access"), Not(HasSubstr("the weights"))));
}

TEST_P(NcclFallback, LibraryIsNotLoadedWhenAnotherTransportIsRequested) {
  const ScopedEnvironmentVariable transport("GRADSHARD_GPU_TRANSPORT", "pinned");
  const CommandResult job = run_job("");
  expect_fallback(job, "it was requested");
  EXPECT_THAT(job.output, Not(HasSubstr("the fake NCCL is loaded")));
}

}  // namespace
}  // namespace gradshard
