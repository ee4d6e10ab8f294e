// What a worker resumes from when it, or its whole job, is restarted.

#include "server/transactions/transaction_scheduler.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

class ServiceRestarts : public ServiceTest {
 protected:
  Cluster connect_as(int worker, ConnectOptions job) const {
    job.worker = worker;
    return connect_to_service(job);
  }

  void wait_until_awaited(int worker) const {
    wait_until([&] {
      return std::ranges::contains(
          RawClient(shards[0].get_address()).request_status().awaited_workers, worker);
    });
  }

  /// Runs a step of worker 1, and starts another, which a staleness of 1 makes wait for worker 0.
  Ticket<StepReport> start_delayed_step(Cluster& cluster) const {
    const Table table = cluster.find_table("items");
    add_to_row(cluster, table, 0, 1);
    table.push(make_selected_rows({0, 1}, {-1, -1}, 2));
    Ticket<StepReport> step = cluster.step_async();
    wait_until_awaited(0);
    return step;
  }

  static void run_barrier(Cluster& first, Cluster& second) {
    auto result = std::async(std::launch::async, [&] { first.barrier(); });
    second.barrier();
    result.get();
  }

  static void run_step(Cluster& first, Cluster& second) {
    Ticket<StepReport> step = first.step_async();
    second.step();
    step.wait();
  }
};
INSTANTIATE_ON_DEVICES(ServiceRestarts, kCpuOnly);

ConnectOptions make_job_options(Consistency consistency, const char* name = "a") {
  return {.workers = 2,
          .job = name,
          .consistency = consistency,
          .staleness = consistency == Consistency::bounded ? 1 : 0};
}

TEST_P(ServiceRestarts, NamedJobResumesAfterOtherJobs) {
  start_shards(2, "--min-log 1KiB");
  {
    Cluster cluster = connect_to_service({.job = "a"});
    const Table table = cluster.table(make_sgd_table_options(2));
    table.set_learning_rate(0.5);
    for (int i = 0; i < 3; ++i) add_to_row(cluster, table, 0, 2);
  }
  for (const int other_step_count : {0, 1, 50}) {  // The last includes a snapshot.
    {
      Cluster other = connect_to_service();
      EXPECT_EQ(other.find_table("items").learning_rate(), 1);
      for (int i = 0; i < other_step_count; ++i) other.step();
    }
    connect_to_service({.workers = 2, .job = "a"});
    for (ShardProcess& shard : shards) shard.restart();
    const Cluster resumed = connect_to_service({.job = "a"});
    EXPECT_EQ(resumed.steps(), 3);
    EXPECT_EQ(resumed.find_table("items").learning_rate(), 0.5);
  }
  Cluster cluster = connect_to_service({.job = "a"});
  EXPECT_EQ(add_to_row(cluster, cluster.find_table("items"), 1, 2).step, 4);
  EXPECT_EQ(read_all_rows(cluster.find_table("items")), (Floats{3, 1}));
}

TEST_P(ServiceRestarts, FailedUnnamedJobResumesAfterOtherClientsUntilItEnds) {
  start_shards(2, "--job-timeout 0");
  Cluster failed = connect_to_service();
  add_to_row(failed, failed.table(make_sgd_table_options(1)), 0, 1);
  std::move(failed).abandon();
  const auto wait_until_disconnected = [&] {
    wait_until([&] {
      return RawClient(shards[0].get_address()).request_status().connected_workers.empty();
    });
  };
  for (const ConnectOptions& other :
       {ConnectOptions{}, ConnectOptions{.job = "a"}, ConnectOptions{}}) {
    wait_until_disconnected();
    EXPECT_EQ(read_all_rows(connect_to_service(other).find_table("items")), Floats{1});
  }
  wait_until_disconnected();
  EXPECT_EQ(connect_to_service().steps(), 1);
  EXPECT_EQ(connect_to_service().steps(), 0);
}

TEST_P(ServiceRestarts, WorkerThatHasLeftUnnamedJobWaitsForTheNext) {
  for (const Consistency consistency : {Consistency::sync, Consistency::async}) {
    start_shards(2);
    const ConnectOptions job = make_job_options(consistency, "");
    std::optional<Cluster> first = connect_as(0, job);
    std::optional<Cluster> second = connect_as(1, job);
    run_step(*first, *second);
    first.reset();
    auto next_step_count =
        std::async(std::launch::async, [&] { return connect_as(0, job).steps(); });
    EXPECT_EQ(next_step_count.wait_for(300ms), std::future_status::timeout);
    second.reset();
    EXPECT_EQ(next_step_count.get(), 0);
  }
}

TEST_P(ServiceRestarts, TimeoutNamesTheUnnamedJobThatHasNotEnded) {
  start_shards(1);
  ConnectOptions job = make_job_options(Consistency::async, "");
  const Cluster second = connect_as(1, job);
  connect_as(0, job).step();
  job.timeout = 1s;
  EXPECT_THAT(get_error_message<PeerError>([&] { connect_as(0, job); }),
              HasSubstr("the end of the unnamed job"));
}

TEST_P(ServiceRestarts, WorkerThatHasLeftUnnamedJobRejoinsIfOthersRestartOrWait) {
  start_shards(2);
  const ConnectOptions job = make_job_options(Consistency::sync, "");
  std::optional<Cluster> first = connect_as(0, job);
  Cluster second = connect_as(1, job);
  run_step(*first, second);
  first.reset();
  std::move(second).abandon();
  wait_until([&] {
    return RawClient(shards[1].get_address()).request_status().connected_workers.empty() &&
           RawClient(shards[0].get_address()).request_status().connected_workers.empty();
  });
  second = connect_as(1, job);
  EXPECT_EQ(second.steps(), 1);
  EXPECT_EQ(connect_as(0, job).steps(), 1);

  Ticket<StepReport> step = second.step_async();
  EXPECT_EQ(connect_as(0, job).step().step, 2);
  step.wait();
}

TEST_P(ServiceRestarts, RestartedWorkerSkipsOnlyTheBarriersThatItHadPassed) {
  for (const Consistency consistency : {Consistency::sync, Consistency::async}) {
    start_shards(2);
    const ConnectOptions job = make_job_options(consistency);
    Cluster first = connect_as(0, job);
    Cluster second = connect_as(1, job);
    run_barrier(first, second);
    run_step(first, second);
    run_barrier(first, second);
    std::move(second).abandon();
    second = connect_as(1, job);
    second.barrier();
    auto next_barrier = std::async(std::launch::async, [&] { second.barrier(); });
    wait_until_awaited(0);
    first.barrier();
    next_barrier.get();
  }
}

TEST_P(ServiceRestarts, BarrierWaitsAgainIfAllWorkersRestart) {
  for (const int first_step_count : {0, 1}) {
    start_shards(2);
    const ConnectOptions job = make_job_options(Consistency::async);
    Cluster first = connect_as(0, job);
    Cluster second = connect_as(1, job);
    run_barrier(first, second);
    for (int i = 0; i < first_step_count; ++i) first.step();
    std::move(first).abandon();
    std::move(second).abandon();
    second = connect_as(1, job);
    auto barrier = std::async(std::launch::async, [&] { second.barrier(); });
    first = connect_as(0, job);
    EXPECT_EQ(barrier.wait_for(300ms), std::future_status::timeout);
    first.barrier();
    barrier.get();
  }
}

TEST_P(ServiceRestarts, RecoveredStepOfReplacedProcessDoesNotCountAsPassingABarrier) {
  detail::TransactionScheduler scheduler(detail::JobConfig{1, {.worker_count = 2}});
  scheduler.add_incarnation(0, {.incarnation = 1});
  scheduler.add_prepared(0, {{.operation = detail::Operation::step, .transaction_id = 1}}, {});
  EXPECT_TRUE(scheduler.get_worker(0).is_past_last_barrier);
  scheduler.add_incarnation(0, {.incarnation = 2});

  detail::LogMetadata metadata;
  scheduler.write_state(metadata.state, true);
  scheduler.write_replies(metadata);
  detail::TransactionScheduler recovered(metadata);
  recovered.add_prepared(0, *scheduler.get_open_transaction(0), {});
  EXPECT_FALSE(recovered.get_worker(0).is_past_last_barrier);
}

TEST_P(ServiceRestarts, LeaveReachesShardThatIsRestarting) {
  start_shards(2);
  const ConnectOptions job = make_job_options(Consistency::bounded);
  Cluster first = connect_as(0, job);
  std::optional<Cluster> second = connect_as(1, job);
  shards[1].kill();
  auto leave = std::async(std::launch::async, [&] { second.reset(); });
  EXPECT_EQ(leave.wait_for(3s), std::future_status::timeout);
  shards[1].restart();
  for (int step = 1; step <= 3; ++step) EXPECT_EQ(first.step().step, step);
}

TEST_P(ServiceRestarts, LoadSupersedesStepThatStalenessHasDelayed) {
  for (const bool rejoins_before_load : {false, true}) {
    start_shards(2);
    const ConnectOptions job = make_job_options(Consistency::bounded);
    Cluster first = connect_as(0, job);
    const Table table = first.table(make_sgd_table_options(2));
    first.save("start");
    Cluster second = connect_as(1, job);
    Ticket<StepReport> delayed_step = start_delayed_step(second);
    std::move(second).abandon();
    if (rejoins_before_load) second = connect_as(1, job);
    first.load("start");
    shards[1].restart();
    first.step();
    EXPECT_EQ(connect_as(1, job).steps(), 0);
    EXPECT_EQ(read_all_rows(table), (Floats{0, 0}));
  }
}

TEST_P(ServiceRestarts, LoadOfWeightsOverwritesDelayedStepAndCountsIt) {
  start_shards(2);
  const ConnectOptions job = make_job_options(Consistency::bounded);
  Cluster first = connect_as(0, job);
  const Table table = first.table(make_sgd_table_options(2));
  first.save("start");
  Cluster second = connect_as(1, job);
  Ticket<StepReport> delayed_step = start_delayed_step(second);
  first.load("start", {.weights_only = true});
  shards[1].restart();
  first.step();
  EXPECT_EQ(delayed_step.wait().step, 2);
  EXPECT_EQ(read_all_rows(table), (Floats{0, 0}));
}

}  // namespace
}  // namespace gradshard
