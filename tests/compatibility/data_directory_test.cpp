// Data directories of format version 1. tests/fixtures/README.md lists what each contains.

#include <filesystem>

#include "tests/compatibility/service_workload.h"
#include "tests/support/service_fixture.h"

namespace gradshard::compatibility {
namespace {

class DataDirectoryV1 : public ServiceTest {
 protected:
  static constexpr std::int64_t kRestartStep = 7;

  static void copy_fixture(const std::string& name, const std::string& destination) {
    std::filesystem::remove_all(destination);
    std::filesystem::copy(GRADSHARD_FIXTURES "/" + name, destination,
                          std::filesystem::copy_options::recursive);
  }

  void start_from_fixture(const std::string& fixture, int shard_count) {
    start_shards(shard_count);
    for (int shard = 0; shard < shard_count; ++shard) {
      shards[shard].kill();
      copy_fixture(fmt::format("{}/shard-{}", fixture, shard), shards[shard].get_data_directory());
    }
    restart_shards();
  }

  void restart_shards() {
    for (ShardProcess& shard : shards) shard.restart();
  }

  void expect_sync_job_resumes() {
    const ConnectOptions options{.workers = 2, .job = "fixture"};
    const auto connect_as = [&](int worker) {
      return connect_to_service({.worker = worker, .workers = 2, .job = "fixture"});
    };
    {
      // Worker 1 completes step 4 on shard 0. Worker 0's rejoin then commits it on shard 1.
      Cluster worker1 = connect_as(1);
      EXPECT_EQ(worker1.steps(), 4);
      auto training = std::async(std::launch::async, [&] {
        EXPECT_TRUE(train_step(worker1).is_flag_raised);
        train_until(worker1, kRestartStep);
      });
      wait_until([&] {
        return RawClient(shards[0].get_address()).request_status().state.workers[0].step_count == 5;
      });
      Cluster worker0 = connect_as(0);
      EXPECT_EQ(worker0.steps(), 5);
      train_until(worker0, kRestartStep);
      training.get();
    }
    restart_shards();
    run_workers(options, [](Cluster& cluster) {
      EXPECT_EQ(cluster.steps(), kRestartStep);
      train_until(cluster, kServiceStepCount);
      EXPECT_EQ(to_bits(read_all_weights(cluster)), read_expected_weights("service-v1-two-shards"));
    });
  }

  Cluster connect_to_bounded_job(int worker) const {
    return connect_to_service({.worker = worker,
                               .workers = 2,
                               .job = "fixture",
                               .consistency = Consistency::bounded,
                               .staleness = 1});
  }

  /// The workers alternate on one thread, so the order of their updates is deterministic.
  static void train_alternately(Cluster& worker0, Cluster& worker1, std::int64_t step_count) {
    while (worker1.steps() < step_count) {
      train_until(worker0, worker1.steps() + 1);
      train_step(worker1);
    }
  }

  void expect_bounded_job_resumes() {
    {
      // Worker 0's committed step 3 waits for step 2 of worker 1, which was only prepared.
      Cluster worker1 = connect_to_bounded_job(1);
      EXPECT_EQ(worker1.steps(), 2);
      train_step(worker1);
      Cluster worker0 = connect_to_bounded_job(0);
      EXPECT_EQ(worker0.steps(), 4);
      train_alternately(worker0, worker1, kRestartStep);
    }
    restart_shards();
    Cluster worker0 = connect_to_bounded_job(0);
    Cluster worker1 = connect_to_bounded_job(1);
    EXPECT_EQ(worker0.steps(), kRestartStep);
    EXPECT_EQ(worker1.steps(), kRestartStep);
    train_alternately(worker0, worker1, kServiceStepCount);
    EXPECT_EQ(to_bits(read_all_weights(worker0)), read_expected_weights("service-v1-bounded"));
  }
};
INSTANTIATE_ON_DEVICES(DataDirectoryV1, kCpuOnly);

TEST_P(DataDirectoryV1, RejoinCompletesStepCommittedOnOneShard) {
  start_from_fixture("service-v1-two-shards", 2);
  expect_sync_job_resumes();
}

TEST_P(DataDirectoryV1, RestartBeforeRejoinKeepsStepCommittedOnOneShard) {
  start_from_fixture("service-v1-two-shards", 2);
  restart_shards();
  expect_sync_job_resumes();
}

TEST_P(DataDirectoryV1, RejoinWithdrawsStepThatNoShardHasApplied) {
  start_from_fixture("service-v1-two-shards", 2);
  const ConnectOptions options{.workers = 2, .job = "fixture"};
  EXPECT_EQ(connect_to_service(options).steps(), 4);
  run_workers(options, [](Cluster& cluster) {
    train_until(cluster, kServiceStepCount);
    EXPECT_EQ(to_bits(read_all_weights(cluster)), read_expected_weights("service-v1-two-shards"));
  });
}

TEST_P(DataDirectoryV1, RejoinAppliesCommittedStepAndDropsPreparedStep) {
  start_from_fixture("service-v1-bounded", 2);
  expect_bounded_job_resumes();
}

TEST_P(DataDirectoryV1, RestartBeforeRejoinKeepsOpenTransactionsOfBoundedJob) {
  start_from_fixture("service-v1-bounded", 2);
  restart_shards();
  expect_bounded_job_resumes();
}

TEST_P(DataDirectoryV1, RecoveryRepeatsLoadThatHasNoSnapshot) {
  const std::string fixture = "service-v1-interrupted-load";
  const ConnectOptions options{.job = "fixture", .consistency = Consistency::async};
  copy_fixture(fixture + "/checkpoints", get_path("saved"));
  start_from_fixture(fixture, 1);
  {
    Cluster cluster = connect_to_service(options);
    EXPECT_EQ(cluster.steps(), 3);
    train_until(cluster, kRestartStep);
  }
  std::filesystem::remove_all(get_path("saved"));
  restart_shards();
  Cluster cluster = connect_to_service(options);
  EXPECT_EQ(cluster.steps(), kRestartStep);
  train_until(cluster, kServiceStepCount);
  EXPECT_EQ(to_bits(read_all_weights(cluster)), read_expected_weights(fixture));
}

}  // namespace
}  // namespace gradshard::compatibility
