#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <numeric>
#include <thread>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

namespace fs = std::filesystem;
using detail::Operation;
using testing::StartsWith;

// See docs/log.md.
constexpr std::size_t kFirstSyncMarkOffset = 40;
constexpr std::size_t kFirstRecordOffset = 72;

class ServiceDurability : public ServiceTest {
 protected:
  /// Adds 1 to the only row, `step_count` times.
  void increment_counter(int step_count) const {
    Cluster cluster = connect_to_service();
    const Table table = cluster.table(make_sgd_table_options(1));
    for (int step = 0; step < step_count; ++step) add_to_row(cluster, table, 0, 1);
  }
  float read_counter() const {
    return read_all_rows(connect_to_service({.read_only = true}).find_table("items"))[0];
  }
  std::string get_log_path() const { return shards[0].get_data_directory() + "/log"; }
  std::string get_restart_error() {
    return get_error_message<std::runtime_error>([&] { shards[0].restart(); });
  }
  /// Excludes the space that the file reserves.
  std::size_t get_log_byte_count() const {
    return RawClient(shards[0].get_address()).request_status().log_bytes;
  }
  /// Recovers in this process, which is faster than a restart. Returns worker 0's step count.
  std::int64_t recover_step_count() {
    const detail::DurableShard shard(workspace.context(),
                                     {.data_directory = shards[0].get_data_directory()});
    return shard.get_scheduler().get_worker(0).step_count;
  }
  void expect_log_is_rejected(const std::string& log) {
    write_file(get_log_path(), log);
    EXPECT_THAT(get_error_message<FileError>([&] { recover_step_count(); }),
                HasSubstr(get_log_path()));
    EXPECT_TRUE(read_file(get_log_path()) == log);
  }

  Workspace workspace{1};
};
INSTANTIATE_ON_DEVICES(ServiceDurability, kCpuOnly);

using ServiceRecovery = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceRecovery, kCpuAndGpu);

TEST_P(ServiceRecovery, RestartFromLogAndSnapshotIsBitwiseIdentical) {
  Bits expected_bits;
  run_cluster({1, 0}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    run_training_steps(cluster, tables, 0, 12);
    expected_bits = read_weight_bits(tables);
  });
  for (const char* options : {"", "--min-log 1KiB", "--no-sync --min-log 1KiB"}) {
    start_shards(2, options);
    Cluster cluster = connect_to_service();
    const auto tables = make_tables(cluster);
    for (int step = 0; step < 12; step += 3) {
      run_training_steps(cluster, tables, step, step + 3);
      shards[step % 2].restart();
    }
    EXPECT_EQ(read_weight_bits(tables), expected_bits) << options;
  }
}

TEST_P(ServiceRecovery, RestartPreservesAdmissionCountsAndHalfPrecisionWeights) {
  const auto train_hashed_table = [&](Cluster& cluster,
                                      const std::function<void(int)>& after_step) {
    const Table table = cluster.table({.name = "keys",
                                       .dim = 3,
                                       .optimizer = Adam{},
                                       .dtype = DType::float16,
                                       .wire = DType::bfloat16,
                                       .hashed = Hashed{2, 3}});
    Random random(1);
    for (int step = 0; step < 20; ++step) {
      const Found found = table.lookup(make_ids(random.draw_uniform_ids(40, 100)));
      cluster.step(found, found.values());
      after_step(step);
    }
    return to_bits(read_rows(table, random.draw_uniform_ids(500, 100)));
  };
  Cluster local_cluster = Cluster::local();
  start_shards(2, "--min-log 1KiB");
  Cluster service_cluster = connect_to_service();
  EXPECT_EQ(train_hashed_table(service_cluster, [&](int step) { shards[step % 2].restart(); }),
            train_hashed_table(local_cluster, [](int) {}));
}

TEST_P(ServiceDurability, RestartRecoversPreparedStepOnPartiallyLoadedTable) {
  start_shards(1);
  const ConnectOptions job{.workers = 2, .job = "a", .consistency = Consistency::async};
  {
    Cluster cluster = connect_to_service(job);
    cluster.table(make_sgd_table_options(1));
    cluster.save("c");
  }
  detail::Manifest manifest = detail::Manifest::read(get_path("saved/c"));
  manifest.directory = "missing";
  RawClient preparing_client(shards[0].get_address());
  preparing_client.join_as_worker(1);
  EXPECT_TRUE(
      preparing_client.send_request(make_row_request(Operation::step, {0}, {1}, 1)).is_ok());
  RawClient loading_client(shards[0].get_address());
  loading_client.join_as_worker(0);
  EXPECT_FALSE(loading_client
                   .send_request({{.operation = Operation::load,
                                   .flags = {.is_auto_commit = true},
                                   .transaction_id = 2},
                                  detail::CheckpointRequest{manifest, {0}}.encode()})
                   .is_ok());
  shards[0].restart();
  EXPECT_THAT(get_error_message([&] { read_counter(); }), HasSubstr("is partially loaded"));
  connect_to_service(job).load("c");
  EXPECT_EQ(read_counter(), 0);
}

TEST_P(ServiceDurability, SnapshotsBoundLogSizeAndLoadAsCheckpoints) {
  start_shards(1, "--min-log 4KiB");
  increment_counter(300);
  shards[0].restart();
  EXPECT_EQ(read_counter(), 300);
  EXPECT_LT(get_log_byte_count(), 8192);
  EXPECT_LT(fs::file_size(get_log_path()), 8192 + 12'000);  // With the reserve.
  const auto names = list_entry_names(shards[0].get_data_directory());
  ASSERT_THAT(names, testing::ElementsAre("log", "service.lock", StartsWith("snapshot-")));
  Cluster local_cluster = Cluster::local();
  local_cluster.load(shards[0].get_data_directory() + "/" + names.back());
  EXPECT_GT(read_all_rows(local_cluster.find_table("items"))[0], 250);
}

TEST_P(ServiceDurability, RestartDiscardsOnlyTornLogTail) {
  start_shards(1);
  Cluster cluster = connect_to_service();
  const Table table = cluster.table(make_sgd_table_options(1));
  add_to_row(cluster, table, 0, 1);
  const std::string before = read_file(get_log_path()).substr(0, get_log_byte_count());
  add_to_row(cluster, table, 0, 1);
  const std::size_t record_bytes = get_log_byte_count() - before.size();
  shards[0].kill();
  // A power failure during the second step leaves the sync marks of the first.
  const std::string record = read_file(get_log_path()).substr(before.size(), record_bytes);
  for (const std::string& torn_log :
       {before + record.front(), before + record.substr(0, record_bytes - 1),
        before + std::string(5000, 0), before + std::string(50, 0) + record.substr(50)}) {
    write_file(get_log_path(), torn_log);
    shards[0].restart();
    EXPECT_EQ(read_counter(), 1);
    shards[0].kill();
  }
  shards[0].restart();
  EXPECT_THAT(get_error_message<PeerError>([&] { add_to_row(cluster, table, 0, 1); }),
              HasSubstr("an older state"));
}

TEST_P(ServiceDurability, RecoveryRejectsLogWhenAnySyncedByteIsCorrupt) {
  start_shards(1);
  increment_counter(2);
  const std::size_t byte_count = get_log_byte_count();
  shards[0].kill();
  const std::string valid_log = read_file(get_log_path());
  for (std::size_t offset = 0; offset < byte_count; ++offset) {
    SCOPED_TRACE(offset);
    std::string corrupt_log = valid_log;
    corrupt_log[offset] ^= 4;
    if (offset >= kFirstSyncMarkOffset && offset < kFirstRecordOffset) {
      write_file(get_log_path(), corrupt_log);
      EXPECT_EQ(recover_step_count(), 2) << "a power failure can tear one sync mark";
      corrupt_log[kFirstSyncMarkOffset + (offset - kFirstSyncMarkOffset + 16) % 32] ^= 4;
    }
    expect_log_is_rejected(corrupt_log);
  }
}

TEST_P(ServiceDurability, RecoveryRejectsLogThatHasLostItsEnd) {
  for (const auto& [options, signal_number] :
       {std::pair{"", SIGKILL}, {"", SIGTERM}, {"--no-sync", SIGTERM}}) {
    start_shards(1, options);
    increment_counter(2);
    const std::size_t byte_count = get_log_byte_count();
    shards[0].get_process().send_signal(signal_number);
    shards[0].get_process().wait_for_exit();
    const std::string valid_log = read_file(get_log_path());
    for (std::size_t size = 0; size < byte_count; ++size) {
      const bool is_record_boundary = valid_log.compare(size, 4, "RECD") == 0;
      if (!is_record_boundary && size % 97 != 0 && size + 1 < byte_count) continue;
      SCOPED_TRACE(size);
      std::string log = valid_log.substr(0, size);
      expect_log_is_rejected(log);
      log.resize(valid_log.size());
      if (log != valid_log) expect_log_is_rejected(log);
    }
    write_file(get_log_path(), valid_log.substr(0, byte_count));
    EXPECT_EQ(recover_step_count(), 2);
  }
}

TEST_P(ServiceDurability, RestartRejectsDirectoryWhoseLogWasRemovedBeforeFirstSnapshot) {
  start_shards(1);
  increment_counter(1);
  shards[0].kill();
  fs::remove(get_log_path());
  EXPECT_THAT(get_restart_error(), HasSubstr(get_log_path() + ": it is missing"));
}

TEST_P(ServiceDurability, DataIsPrivateInDirectoryThatExistedBefore) {
  for (const bool has_other_files : {false, true}) {
    start_shards(1, "--min-log 1KiB");
    const fs::path directory = shards[0].get_data_directory();
    const auto expect_private_entries = [&] {
      for (const std::string& name : list_entry_names(directory)) {
        if (name == "notes") continue;
        EXPECT_EQ(fs::status(directory / name).permissions() & ~fs::perms::owner_all,
                  fs::perms::none)
            << name;
      }
    };
    increment_counter(30);
    shards[0].kill();
    expect_private_entries();

    if (has_other_files) write_file(directory / "notes", "");
    fs::permissions(directory, fs::perms::all);
    for (const fs::directory_entry& entry : fs::directory_iterator(directory))
      fs::permissions(entry, fs::perms::all);
    shards[0].restart();
    EXPECT_EQ(fs::status(directory).permissions(),
              has_other_files ? fs::perms::all : fs::perms::owner_all);
    shards[0].kill();
    expect_private_entries();
  }
}

TEST_P(ServiceDurability, ForkedChildHoldsNeitherLockNorPort) {
  const detail::ServiceOptions options{.shard = {.data_directory = get_path("data")},
                                       .thread_count = 1};
  std::optional<ShardThread> shard(options);
  const detail::Address address = detail::Address::parse(shard->get_address());

  const pid_t child = fork();
  if (child == 0) {
    raise(SIGSTOP);
    _exit(0);
  }
  const auto kill_child = [](const pid_t* pid) { kill(*pid, SIGKILL), waitpid(*pid, nullptr, 0); };
  const std::unique_ptr<const pid_t, decltype(kill_child)> child_guard(&child);
  int status = 0;
  waitpid(child, &status, WUNTRACED);
  ASSERT_TRUE(WIFSTOPPED(status));

  shard.reset();
  detail::ServiceOptions same_options = options;
  same_options.listen_address = address;
  EXPECT_NO_THROW(detail::Service{same_options});
}

TEST_P(ServiceDurability, RestartNamesMissingSnapshotOrLog) {
  start_shards(1, "--min-log 1KiB");
  increment_counter(30);
  shards[0].restart();
  const std::string file =
      get_shard_file_path(shards[0].get_data_directory() + "/" +
                              list_entry_names(shards[0].get_data_directory()).back(),
                          0);
  for (const std::string& missing_path : {file, get_log_path()}) {
    shards[0].kill();
    fs::rename(missing_path, get_path("moved"));
    EXPECT_THAT(get_restart_error(), HasSubstr(missing_path));
    fs::rename(get_path("moved"), missing_path);
  }
  shards[0].restart();
  EXPECT_EQ(read_counter(), 30);
}

TEST_P(ServiceDurability, ClientsRejectShardRestartedWithEmptyDirectory) {
  for (const int lost_index : {0, 1}) {
    start_shards(2);
    Cluster cluster = connect_to_service({.job = "a"});
    Cluster reader = connect_to_service({.read_only = true});
    const Table table = cluster.table(make_sgd_table_options(2));
    const Table reader_table = reader.find_table("items");
    add_to_row(cluster, table, 0, 1);
    shards[lost_index].kill();
    fs::remove_all(shards[lost_index].get_data_directory());
    shards[lost_index].restart();

    const auto is_expected_error =
        AllOf(HasSubstr(shards[lost_index].get_address()), HasSubstr("shard instance id mismatch"));
    EXPECT_THAT(get_error_message<PeerError>([&] { add_to_row(cluster, table, 0, 1); }),
                is_expected_error);
    EXPECT_THAT(get_error_message<PeerError>([&] { read_all_rows(reader_table); }),
                is_expected_error);
    for (const ConnectOptions& new_client_options :
         {ConnectOptions{.job = "a"}, {}, {.read_only = true}})
      EXPECT_THAT(get_error_message([&] { connect_to_service(new_client_options); }),
                  is_expected_error);
    EXPECT_THAT(RawClient(shards[lost_index].get_address()).request_status().state.tables,
                testing::IsEmpty());
  }
}

TEST_P(ServiceDurability, ClientsRejectShardRestoredFromOlderBackup) {
  for (const int restored_index : {0, 1}) {
    for (const char* later_job : {"a", "b"}) {
      start_shards(2, "--job-timeout 0");
      const auto train_job = [&](const char* job) {
        Cluster cluster = connect_to_service({.job = job});
        add_to_row(cluster, cluster.table(make_sgd_table_options(2)), 0, 1);
      };
      train_job("a");
      const std::string file = shards[restored_index].get_data_directory() + "/log";
      const std::string backup = read_file(file);
      train_job(later_job);
      shards[restored_index].kill();
      write_file(file, backup);
      shards[restored_index].restart();
      for (const char* job : {later_job, "c"})
        EXPECT_THAT(get_error_message([&] { train_job(job); }), HasSubstr("older backup")) << job;
      EXPECT_THAT(get_error_message([&] { connect_to_service({.read_only = true}); }),
                  HasSubstr("older backup"));
    }
  }
}

TEST_P(ServiceDurability, FullLogRejectsStepOnAllShardsAndWorkersUntilSpaceIsFreed) {
  start_shards(2);
  shards[1].restart("prlimit --fsize=60000: ");
  const ConnectOptions job{.workers = 2, .job = "a"};
  const Ids ids = [] {
    Ids all_ids(1000);
    std::ranges::iota(all_ids, 0);
    return all_ids;
  }();
  // Only worker 0's steps are large, so worker 1 must learn of their rejection.
  const auto run_step = [&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1000));
    if (cluster.rank() == 0) table.push(make_selected_rows(ids, Floats(1000, -1), 1000));
    cluster.step();
  };
  std::array<int, 2> step_counts{};
  run_workers(job, [&](Cluster& cluster) {
    EXPECT_THAT(get_error_message<FileError>([&] {
                  for (int& count = step_counts[cluster.rank()]; count < 100; ++count)
                    run_step(cluster);
                }),
                HasSubstr(shards[1].get_data_directory() + "/log: cannot allocate"));
  });
  EXPECT_GT(step_counts[0], 0);
  EXPECT_EQ(step_counts[0], step_counts[1]);
  const auto read_weights = [&] {
    return read_all_rows(connect_to_service({.read_only = true}).find_table("items"));
  };
  shards[1].restart("prlimit --fsize=60000: ");
  EXPECT_EQ(read_weights(), Floats(1000, step_counts[0]));

  run_workers(job, [&](Cluster& cluster) {
    EXPECT_EQ(cluster.steps(), step_counts[0]);
    run_command(
        fmt::format("prlimit --fsize=unlimited --pid {}", shards[1].get_process().get_pid()));
    run_step(cluster);
  });
  shards[1].restart();
  EXPECT_EQ(read_weights(), Floats(1000, step_counts[0] + 1));
}

TEST_P(ServiceDurability, FullLogRejectsJoinOnceItsReserveIsExhausted) {
  start_shards(1, "--job-timeout 0");
  increment_counter(1);
  shards[0].restart(fmt::format("prlimit --fsize={} ", fs::file_size(get_log_path())));
  int join_count = 0;
  EXPECT_THAT(get_error_message<FileError>([&] {
                for (; join_count < 100; ++join_count) connect_to_service({.job = "a"});
              }),
              HasSubstr("cannot allocate"));
  EXPECT_GT(join_count, 5);
  EXPECT_EQ(read_counter(), 1);
}

TEST_P(ServiceDurability, SigtermDrainsRepliesAndKeepsPendingStep) {
  start_shards(1);
  Cluster first_worker = connect_to_service({.workers = 2});
  const Table table = first_worker.table(make_sgd_table_options(5'000'000));
  table.push(make_selected_rows({0}, {-1}, table.rows()));
  Ticket<StepReport> step = first_worker.step_async();
  RawClient reader(shards[0].get_address(), detail::Access::read);
  wait_until([&] { return !reader.request_status().awaited_workers.empty(); });

  Ids all_ids(table.rows());
  std::ranges::iota(all_ids, 0);
  ASSERT_TRUE(reader.send_request(make_row_request(Operation::pull, all_ids)).is_ok());
  shards[0].get_process().send_signal(SIGTERM);
  std::this_thread::sleep_for(100ms);
  Floats weights(all_ids.size(), 1);
  reader.receive_bytes(weights);
  EXPECT_EQ(weights.back(), 0);
  EXPECT_EQ(shards[0].get_process().wait_for_exit(), 0);

  shards[0].restart();
  connect_to_service({.worker = 1, .workers = 2}).step();
  EXPECT_EQ(step.wait().step, 1);
  EXPECT_EQ(read_rows(table, {0}), Floats{1});
}

TEST_P(ServiceDurability, ServeRejectsLockedDirectoryOrDifferentShardCount) {
  start_shards(1);
  const std::string serve_command = get_program_path("gradshard") +
                                    " serve --listen 127.0.0.1:0 --data " +
                                    shards[0].get_data_directory();
  const CommandResult second_server = run_command(serve_command);
  EXPECT_EQ(second_server.status, 1);
  EXPECT_THAT(second_server.output, HasSubstr("another server holds this lock"));
  shards[0].kill();
  EXPECT_THAT(run_command(serve_command + " --shard 0/2").output,
              HasSubstr("shard 0/1, but --shard is 0/2"));
}

TEST_P(ServiceDurability, RestartOpensDataDirectoryOfFormatVersion1) {
  start_shards(1);
  shards[0].kill();
  fs::remove_all(shards[0].get_data_directory());
  fs::copy(GRADSHARD_FIXTURES "/service-v1", shards[0].get_data_directory(),
           fs::copy_options::recursive);
  shards[0].restart();
  // It has a snapshot, steps 1 to 5 of both workers, and step 6 of worker 0 only.
  {
    // Worker 0's rejoin would withdraw that step, whose gradients this test cannot reproduce.
    Cluster cluster = connect_to_service({.worker = 1, .workers = 2, .job = "fixture"});
    run_training_steps(cluster, make_tables(cluster), 5, 6);
  }
  run_workers({.workers = 2, .job = "fixture"}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    run_training_steps(cluster, tables, 6, 8);
    EXPECT_EQ(read_weight_bits(tables), read_expected_weights("service-v1"));
  });
}

}  // namespace
}  // namespace gradshard
