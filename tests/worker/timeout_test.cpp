#include <chrono>
#include <ctime>
#include <latch>
#include <thread>

#include "tests/support/device_fixture.h"
#include "tests/support/programs.h"

namespace gradshard {
namespace {

using namespace std::chrono_literals;

TEST(ClusterTimeout, LookupThrowsAndNamesUnresponsiveWorker) {
  for (const int server_count : {0, 1}) {
    std::latch others_have_failed(1 + server_count);
    Cluster::run_threads(
        2 + server_count, {.servers = server_count, .timeout = 1s}, [&](Cluster& cluster) {
          const auto run_training = [&] {
            const Table table = cluster.table({.name = "items", .rows = 10, .dim = 1});
            cluster.step();
            if (cluster.rank() == 1) return others_have_failed.wait();
            table.lookup(Ids{1});
          };
          if (cluster.rank() == 1) return run_training();
          EXPECT_THAT(get_error_message<PeerError>(
                          [&] { cluster.is_worker() ? run_training() : void(cluster.serve()); }),
                      AllOf(HasSubstr("worker rank 1"), HasSubstr("'items'"), HasSubstr("step 2")));
          if (cluster.is_worker()) EXPECT_THROW(cluster.step(), PeerError);
          others_have_failed.count_down();
        });
  }
}

TEST(ClusterTimeout, StepThrowsImmediatelyWhenWorkerHasLeft) {
  for (const int server_count : {0, 2}) {
    const auto program = [](Cluster& cluster) {
      if (!cluster.is_worker()) cluster.serve();
      if (cluster.rank() == 0) cluster.step();
    };
    EXPECT_THAT(get_error_message<PeerError>([&] {
                  Cluster::run_threads(2 + server_count, {.servers = server_count, .timeout = 24h},
                                       program);
                }),
                HasSubstr("rank 1 has left"));
  }
}

TEST(ClusterTimeout, RunThreadsRethrowsWorkerException) {
  const auto program = [](Cluster& cluster) {
    if (cluster.rank() == 1) throw std::logic_error("user exception");
    cluster.step();
  };
  EXPECT_THROW(Cluster::run_threads(2, {.timeout = 24h}, program), std::logic_error);
}

TEST(ClusterTimeout, IdleServerSleepsAndDoesNotTimeOut) {
  Cluster::run_threads(2, {.servers = 1, .timeout = 400ms}, [](Cluster& cluster) {
    if (cluster.is_worker()) {
      std::this_thread::sleep_for(1500ms);
      EXPECT_EQ(cluster.step().step, 1);
      return;
    }
    cluster.serve();
    timespec cpu_time{};
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &cpu_time);
    EXPECT_LT(std::chrono::seconds(cpu_time.tv_sec) + std::chrono::nanoseconds(cpu_time.tv_nsec),
              300ms);
  });
}

/// Jobs of four ranks, in which the last one fails in its third step.
class FailingRank : public DeviceTest {
 protected:
  static CommandResult run_job(const std::string& fault, int server_count,
                               int timeout_seconds = 3) {
    return run_command(make_mpirun_command(4) + get_program_path("failing_job") + " " + fault +
                       " " + std::to_string(server_count) + " " + to_string(GetParam().device) +
                       " " + std::to_string(timeout_seconds));
  }
  static constexpr int kTimeoutExitStatus = 124;
};
INSTANTIATE_ON_DEVICES(FailingRank, kCpuAndGpu);

TEST_P(FailingRank, EveryWorkerNamesStoppedServer) {
  const CommandResult job = run_job("freeze", 2);
  EXPECT_THAT(job.status, testing::Not(testing::AnyOf(0, kTimeoutExitStatus)));
  for (const char* worker : {"rank 0", "rank 1"}) {
    EXPECT_THAT(job.output,
                testing::ContainsRegex(std::string(worker) + ": step 3, .* on 'items': .*"
                                                             "waited 3.75 s for server rank 3"));
  }
}

TEST_P(FailingRank, ErrorNamesStoppedWorker) {
  const CommandResult job = run_job("freeze", 0);
  EXPECT_THAT(job.status, testing::Not(testing::AnyOf(0, kTimeoutExitStatus)));
  EXPECT_THAT(job.output, testing::ContainsRegex("step 3, .*'items'.* for worker rank 3"));
}

using FailingNcclRank = FailingRank;
INSTANTIATE_ON_DEVICES(FailingNcclRank, kGpuOnly);

TEST_P(FailingNcclRank, StepThrowsWhenRankIsStopped) {
  const ScopedEnvironmentVariable transport("GRADSHARD_GPU_TRANSPORT", "nccl");
  const ScopedEnvironmentVariable log("GRADSHARD_LOG", "info");
  for (const int server_count : {0, 2}) {
    const CommandResult job = run_job("freeze", server_count, 15);  // NCCL takes seconds to start.
    EXPECT_THAT(job.status, testing::Not(testing::AnyOf(0, kTimeoutExitStatus)));
    EXPECT_THAT(job.output, HasSubstr("the GPU transport is nccl"));
    EXPECT_THAT(job.output, testing::ContainsRegex("step 3, .*'items'.* waited .*rank.* 3"));
  }
}

TEST_P(FailingRank, JobEndsWhenRankIsKilledOrThrows) {
  const CommandResult killed_job = run_job("kill", 2);
  EXPECT_THAT(killed_job.status, testing::Not(testing::AnyOf(0, kTimeoutExitStatus)));
  EXPECT_THAT(killed_job.output, HasSubstr("rank 3"));
  const CommandResult throwing_job = run_job("throw", 0);
  EXPECT_THAT(throwing_job.status, testing::Not(testing::AnyOf(0, kTimeoutExitStatus)));
  EXPECT_THAT(throwing_job.output, HasSubstr("user exception"));
}

}  // namespace
}  // namespace gradshard
