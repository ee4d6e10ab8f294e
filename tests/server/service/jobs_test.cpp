// Job membership on a service, and recovery from a worker crash.

#include <cmath>
#include <csignal>
#include <numeric>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using detail::Operation;

class ServiceJobs : public ServiceTest {
 protected:
  /// Starts two shards, creates a table with one row on each, and leaves the job.
  void create_job(const ConnectOptions& job) {
    start_shards(2, "--job-timeout 0");
    Cluster cluster = connect_to_service(job);
    cluster.table(make_sgd_table_options(2));
  }

  /// Prepares a step that adds 1 to both rows, commits it on some shards, and disconnects.
  void crash_during_step(int worker, int prepared_shard_count, int committed_shard_count) const {
    for (int shard = 0; shard < prepared_shard_count; ++shard) {
      RawClient client(shards[shard].get_address());
      client.join_as_worker(worker);
      const Ids row_ids{detail::Placement(2).get_row_id(shard, 0)};
      EXPECT_TRUE(client.send_request(make_row_request(Operation::step, row_ids, {-1}, 1)).is_ok());
      if (shard >= committed_shard_count) continue;
      client.send_bytes(encode_record(
          client.get_context(),
          detail::RequestHeader{.operation = Operation::commit, .transaction_id = 1}));
      wait_until([&] {
        return RawClient(shards[shard].get_address())
                   .request_status()
                   .state.workers[worker]
                   .last_committed_transaction_id == 1;
      });
    }
  }
};
INSTANTIATE_ON_DEVICES(ServiceJobs, kCpuOnly);

TEST_P(ServiceJobs, JoinAppliesStepCommittedOnAnyShardAndAbortsOthers) {
  for (const char* next_job : {"a", "b"}) {
    for (const auto& [prepared_shard_count, committed_shard_count] :
         {std::pair{1, 0}, {2, 0}, {2, 1}, {2, 2}}) {
      create_job({.job = "a"});
      crash_during_step(0, prepared_shard_count, committed_shard_count);
      shards[1].restart();
      Cluster cluster = connect_to_service({.job = next_job});
      const Table table = cluster.find_table("items");
      const float applied_step_count = committed_shard_count > 0 ? 1 : 0;
      EXPECT_EQ(cluster.steps(), *next_job == 'a' ? applied_step_count : 0);
      EXPECT_EQ(read_all_rows(table), Floats(2, applied_step_count));
      add_to_row(cluster, table, 0, 10);
      EXPECT_EQ(read_all_rows(table), (Floats{applied_step_count + 10, applied_step_count}));
    }
  }
}

TEST_P(ServiceJobs, NewJobAbortsSyncStepThatOneWorkerNeverCommitted) {
  create_job({.workers = 2, .job = "a"});
  crash_during_step(0, 2, 2);
  crash_during_step(1, 2, 0);
  Cluster cluster = connect_to_service({.job = "b"});
  EXPECT_EQ(read_all_rows(cluster.find_table("items")), (Floats{0, 0}));
}

TEST_P(ServiceJobs, RejoinDropsStepThatNoShardHasApplied) {
  create_job({.workers = 2, .job = "a"});
  crash_during_step(0, 2, 2);
  Cluster first = connect_to_service({.workers = 2, .job = "a"});
  shards[1].restart();
  Cluster second = connect_to_service({.worker = 1, .workers = 2, .job = "a"});
  EXPECT_EQ(first.steps(), 0);
  EXPECT_EQ(second.steps(), 0);
  Ticket<StepReport> step = first.step_async();
  add_to_row(second, second.find_table("items"), 1, 10);
  step.wait();
  EXPECT_EQ(read_all_rows(first.find_table("items")), (Floats{0, 10}));
}

TEST_P(ServiceJobs, RejoinCompletesStepThatOneShardHasApplied) {
  create_job({.workers = 2, .job = "a"});
  crash_during_step(0, 2, 2);
  crash_during_step(1, 2, 1);
  run_workers({.workers = 2, .job = "a"}, [](Cluster& cluster) {
    EXPECT_EQ(cluster.steps(), 1);
    EXPECT_EQ(read_all_rows(cluster.find_table("items")), (Floats{2, 2}));
  });
}

TEST_P(ServiceJobs, DelayedJoinOfDeadProcessDoesNotFenceItsSuccessor) {
  start_shards(1);
  Cluster cluster = connect_to_service({.job = "a"});
  RawClient predecessor(shards[0].get_address());
  const detail::ShardState state = predecessor.request_status().state;
  const detail::JoinRequest join{
      state.shard_instance_id,
      0,
      state.job.epoch,
      0,
      state.workers[0].incarnation | (detail::JoinRequest::kGenerationSize - 1),
      true};
  EXPECT_EQ(predecessor.send_request({{Operation::join}, serialize_json(join)}).header.status,
            detail::Status::mismatch);
  EXPECT_EQ(cluster.step().step, 1);
}

TEST_P(ServiceJobs, RetriedStepIsAppliedOnceAndGetsSameReply) {
  start_shards(1);
  connect_to_service({.job = "a"}).table(make_sgd_table_options(2));
  for (int attempt = 0; attempt < 3; ++attempt) {
    RawClient client(shards[0].get_address());
    client.join_as_worker(0);
    detail::Request step = make_row_request(Operation::step, {0, 1}, {-1, NAN}, 1);
    step.header.flags.is_auto_commit = true;
    EXPECT_EQ(client.send_request(step).header.skipped_row_count, 1);
    if (attempt == 1) shards[0].restart();
  }
  EXPECT_EQ(read_all_rows(connect_to_service({.read_only = true}).find_table("items")),
            (Floats{1, 0}));
}

TEST_P(ServiceJobs, SecondJobIsRejectedWhileFirstIsLiveAndCountsItsOwnSteps) {
  start_shards(2);
  {
    Cluster first_job = connect_to_service();
    const Table table = first_job.table(make_sgd_table_options(2));
    add_to_row(first_job, table, 0, 1);
    for (const ConnectOptions& other_options : {ConnectOptions{}, {.workers = 2}, {.job = "b"}})
      EXPECT_THAT(get_error_message([&] { connect_to_service(other_options); }),
                  HasSubstr("an unnamed job (1 worker, sync) is live"));
    add_to_row(first_job, table, 0, 1);
  }
  for (const char* name : {"", "b", ""}) {
    Cluster next_job_cluster = connect_to_service({.job = name});
    EXPECT_EQ(
        add_to_row(next_job_cluster, next_job_cluster.table(make_sgd_table_options(2)), 0, 1).step,
        1);
  }
  EXPECT_EQ(read_all_rows(connect_to_service().find_table("items")), (Floats{5, 0}));
}

TEST_P(ServiceJobs, JobStaysLiveAcrossShardRestart) {
  start_shards(1);
  Cluster first_job = connect_to_service({.job = "a"});
  const Table table = first_job.table(make_sgd_table_options(1));
  shards[0].restart();
  EXPECT_THAT(get_error_message([&] { connect_to_service({.job = "b"}); }),
              HasSubstr("more to rejoin"));
  EXPECT_EQ(add_to_row(first_job, table, 0, 1).step, 1);
}

TEST_P(ServiceJobs, JobEndsWhenWorkerLeavesAfterReconnect) {
  start_shards(1);
  for (int job = 0; job < 2; ++job) {
    Cluster cluster = connect_to_service();
    EXPECT_EQ(cluster.step().step, 1);
    shards[0].restart();
  }
}

TEST_P(ServiceJobs, NewJobDoesNotInheritLearningRates) {
  start_shards(1);
  {
    Cluster first_job = connect_to_service({.job = "a"});
    const Table table = first_job.table(make_sgd_table_options(1));
    table.set_learning_rate(0.5);
    add_to_row(first_job, table, 0, 1);
  }
  connect_to_service({.job = "b"}).step();
  EXPECT_EQ(connect_to_service({.job = "b"}).find_table("items").learning_rate(), 1);
}

TEST_P(ServiceJobs, SaveThrowsWhenWorker0DiesBeforeCommit) {
  start_shards(1);
  connect_to_service({.workers = 2, .job = "a"}).table(make_sgd_table_options(1));
  auto worker_1_result = std::async(std::launch::async, [&] {
    EXPECT_THROW(connect_to_service({.worker = 1, .workers = 2, .job = "a"}).save("c"),
                 MismatchError);
  });
  {
    RawClient client(shards[0].get_address());
    client.join_as_worker(0);
    const std::string ok_status(1, static_cast<char>(detail::Status::ok));
    auto run_transaction = [&, transaction_id = 0](Operation operation,
                                                   const std::string& text) mutable {
      EXPECT_TRUE(client
                      .send_request({{.operation = operation,
                                      .flags = {.is_auto_commit = true},
                                      .transaction_id = ++transaction_id},
                                     text})
                      .is_ok());
    };
    run_transaction(Operation::all_gather,
                    detail::encode_string_list({"save to c", ok_status + "0:"}));
    const std::string pending_save =
        client
            .send_request(
                {{Operation::checkpoint_directory},
                 encode_directory_request(detail::DirectoryOperation::begin_save, "c", {"0"})})
            .payload;
    run_transaction(Operation::all_gather,
                    detail::encode_string_list({"save to c (stage 0)", ok_status + pending_save}));
    detail::Manifest manifest{"c", detail::decode_string_list(pending_save)[1]};
    manifest.files.resize(1);
    manifest.add_table(make_sgd_table_options(1));
    run_transaction(Operation::save, detail::CheckpointRequest{manifest}.encode());
  }
  EXPECT_THROW(connect_to_service({.workers = 2, .job = "a"}).save("c"), MismatchError);
  worker_1_result.get();
}

TEST_P(ServiceJobs, OversizedStepOfOneWorkerFailsOnAllWorkers) {
  start_shards(2, "--max-request 1MiB");
  run_workers({.workers = 2}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1'000'000));
    Ids ids(cluster.rank() == 0 ? 1'000'000 : 1);
    std::ranges::iota(ids, 0);
    table.push(make_selected_rows(ids, Floats(ids.size(), -1), table.rows()));
    const auto step = [&] { cluster.step(); };
    EXPECT_THAT(get_error_message(step), HasSubstr("accepts at most 1048576"));
    if (cluster.rank() == 0) cluster.discard_pushes();
    EXPECT_EQ(add_to_row(cluster, table, 1, 1).step, 1);
    EXPECT_EQ(read_rows(table, {0, 1}), (Floats{1, 2}));
  });
}

TEST_P(ServiceJobs, ReplacedWorkerIsFenced) {
  start_shards(2);
  Cluster replaced_worker = connect_to_service({.job = "a"});
  const Table old_table = replaced_worker.table(make_sgd_table_options(2));
  old_table.set_learning_rate(2);
  add_to_row(replaced_worker, old_table, 0, 1);

  Cluster new_worker = connect_to_service({.job = "a"});
  const Table table = new_worker.table(make_sgd_table_options(2));
  EXPECT_EQ(table.learning_rate(), 2);
  EXPECT_THAT(get_error_message<PeerError>([&] { add_to_row(replaced_worker, old_table, 0, 100); }),
              HasSubstr("has replaced worker 0"));
  EXPECT_EQ(add_to_row(new_worker, table, 1, 1).step, 2);
  EXPECT_EQ(read_all_rows(table), (Floats{2, 2}));
}

TEST_P(ServiceJobs, TimeoutNamesMissingWorkerAndStoppedOrKilledShard) {
  start_shards(2);
  const auto get_step_error = [&](const char* job, int worker_count,
                                  const std::function<void()>& inject_fault) {
    Cluster cluster = connect_to_service({.workers = worker_count, .job = job, .timeout = 2s});
    const Table table = cluster.table(make_sgd_table_options(2));
    inject_fault();
    return get_error_message<PeerError>([&] { add_to_row(cluster, table, 0, 1); });
  };
  EXPECT_THAT(get_step_error("a", 3, [] {}), AllOf(HasSubstr("step 1, step on 'items': waited 2 s"),
                                                   HasSubstr("waiting for workers 1, 2")));
  start_shards(2);
  EXPECT_THAT(get_step_error("b", 1, [&] { shards[1].get_process().send_signal(SIGSTOP); }),
              testing::EndsWith("for shard 1 at " + shards[1].get_address()));
  shards[1].restart();
  EXPECT_THAT(get_step_error("b", 1, [&] { shards[0].kill(); }),
              HasSubstr(shards[0].get_address() + ", which cannot be reached: Connection refused"));
}

TEST_P(ServiceJobs, MismatchedCollectivesThrowAndKeepGradients) {
  start_shards(2);
  run_workers({.workers = 2}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    table.push(make_selected_rows({1}, {1}, 2));
    EXPECT_THAT(get_error_message<MismatchError>(
                    [&] { cluster.rank() == 0 ? void(cluster.step()) : cluster.barrier(); }),
                HasSubstr("rank 0 called step on 'items'; rank 1 called barrier"));
    EXPECT_EQ(cluster.step().step, 1);
    if (cluster.rank() == 0) EXPECT_EQ(read_all_rows(table), (Floats{0, -2}));  // Not collective.
  });
}

TEST_P(ServiceJobs, TablesAreConsistentWhenWorkersCreateThemInAnyOrder) {
  start_shards(3, "--in-memory");
  run_workers({.workers = 4}, [](Cluster& cluster) {
    for (int i = 0; i < 12; ++i) {
      const int table_index = (i + 3 * cluster.rank()) % 12;
      cluster.table(make_sgd_table_options(3, 1, std::to_string(table_index)))
          .push(make_selected_rows({0, 1, 2}, Floats(3, static_cast<float>(table_index)), 3));
    }
    cluster.step();
    for (int table_index = 0; table_index < 12; ++table_index)
      EXPECT_THAT(read_all_rows(cluster.find_table(std::to_string(table_index))),
                  testing::Each(-4 * table_index));
  });
}

TEST_P(ServiceJobs, InvalidAddressesAndOptionsThrow) {
  start_shards(2, "--table-memory 1MiB");
  const Addresses addresses = get_addresses();
  EXPECT_THAT(get_error_message([&] { Cluster::connect({addresses[1], addresses[0]}); }),
              HasSubstr("expected shard 0/2 at " + addresses[1] + ", but it is shard 1/2"));
  EXPECT_THAT(get_error_message([&] { Cluster::connect({addresses[0]}); }),
              HasSubstr("is shard 0/2"));
  for (const char* address : {"", "7070", "host", "host:70000", "::1:7070", "tcp://host:7070"})
    EXPECT_THAT(get_error_message([&] { Cluster::connect({address}); }),
                HasSubstr("not an address"));
  EXPECT_THAT(get_error_message([&] { connect_to_service({.worker = 2, .workers = 2}); }),
              HasSubstr("from 0 to 1"));
  EXPECT_THAT(get_error_message([&] { connect_to_service({.consistency = Consistency::bounded}); }),
              HasSubstr("staleness"));

  connect_to_service().table(make_sgd_table_options(2));
  Cluster cluster = connect_to_service();
  EXPECT_THAT(get_error_message([&] { cluster.table(make_sgd_table_options(3)); }),
              AllOf(HasSubstr("'items' exists with other options"), HasSubstr("\"rows\":2")));
  EXPECT_THAT(get_error_message<OutOfMemory>(
                  [&] { cluster.table(make_sgd_table_options(1 << 20, 1, "large")); }),
              HasSubstr("--table-memory"));
  EXPECT_THROW(cluster.table({.name = "on a GPU", .rows = 1, .dim = 1, .device = Device::cuda()}),
               DeviceError);
  EXPECT_EQ(read_all_rows(cluster.table(make_sgd_table_options(1, 1, "large"))), Floats{0});
}

}  // namespace
}  // namespace gradshard
