// Injects a power failure or an I/O error into a service at every call that modifies a file.

#include <atomic>

#include "tests/server/fault_injection_disk.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

class ServiceCrash : public ServiceTest {
 protected:
  static constexpr int kStepCount = 12;

  void TearDown() override { system_call_hook = nullptr; }

  /// The small log limit causes a snapshot every few steps.
  static detail::ServiceOptions make_service_options(const std::string& data_directory) {
    return {.shard = {.data_directory = data_directory, .min_log_bytes = 600}, .thread_count = 1};
  }

  /// Adds 1 to the only row in each step.
  void run_increment_steps(const ShardThread& shard, detail::Timeout timeout) {
    Cluster cluster = Cluster::connect({shard.get_address()}, {.threads = 1, .timeout = timeout});
    const Table table = cluster.table(make_sgd_table_options(1));
    for (acknowledged_step_count = 0; acknowledged_step_count < kStepCount;
         ++acknowledged_step_count)
      add_to_row(cluster, table, 0, 1);
  }

  void expect_acknowledged_steps(const std::string& data_directory) const {
    const int min_step_count = acknowledged_step_count;
    Workspace workspace(1);
    detail::DurableShard shard(workspace.context(), {.data_directory = data_directory});
    const bool has_table = shard.get_engine().get_table_count() == 1;
    float step_count = -1;
    if (has_table) shard.get_engine().pull_rows(0, Ids{0}, Tensor(&step_count, {1, 1}));
    EXPECT_THAT(step_count, testing::AnyOf(min_step_count, min_step_count + 1));
    if (has_table) EXPECT_EQ(shard.get_scheduler().get_worker(0).step_count, step_count);
  }

  std::atomic<int> acknowledged_step_count = -1;  ///< -1 until the table exists.
};
INSTANTIATE_ON_DEVICES(ServiceCrash, kCpuOnly);

TEST_P(ServiceCrash, AcknowledgedStepsSurvivePowerFailureAtAnyCall) {
  fs::create_directory(get_path("disk"));
  FaultInjectionDisk disk;
  int sync_count = 0;
  system_call_hook = [&](const SystemCall& call) {
    for (const unsigned persisted_depth_mask : {0, 2, 4, 8, 14}) {
      disk.write_crash_state(get_path("disk"), get_path("crash-state"), persisted_depth_mask);
      expect_acknowledged_steps(get_path("crash-state/data"));
      fs::remove_all(get_path("crash-state"));
    }
    if (call.name != "fsync") return 0;
    disk.record_sync(call.descriptor);
    ++sync_count;
    return 0;
  };
  run_increment_steps(ShardThread(make_service_options(get_path("disk/data"))), 5min);
  system_call_hook = nullptr;
  EXPECT_GT(sync_count, kStepCount + 10);
}

TEST_P(ServiceCrash, FailedSyncStopsShardAndKeepsAcknowledgedSteps) {
  int stop_count = 0;
  for (int failing_sync = 1, sync_count = 1; sync_count >= failing_sync - 1; ++failing_sync) {
    const std::string data_directory = get_path(std::to_string(failing_sync));
    acknowledged_step_count = -1;
    sync_count = 0;
    {
      ShardThread shard(make_service_options(data_directory));
      system_call_hook = [&](const SystemCall& call) {
        return call.name == "fsync" && ++sync_count == failing_sync ? EIO : 0;
      };
      try {
        run_increment_steps(shard, 1s);
      } catch (const PeerError&) {
        ++stop_count;
      }
      try {
        shard.stop();
      } catch (const FileError& error) {
        EXPECT_THAT(error.what(), HasSubstr("cannot sync"));
      }
    }
    system_call_hook = nullptr;
    expect_acknowledged_steps(data_directory);
  }
  EXPECT_GT(stop_count, kStepCount);
}

/// Fails the writes of snapshots and new logs, whose disk is full, from `first_failing_call` on.
struct FullSnapshotDisk {
  int first_failing_call = 1;
  std::atomic<int> call_count = 0;
  std::atomic<int> failure_count = 0;

  int operator()(const SystemCall& call) {
    if (call.name == "remove" || call.name == "fsync" || call.name == "fallocate") return 0;
    if (call.name == "pwrite" &&
        fs::read_symlink("/proc/self/fd/" + std::to_string(call.descriptor)).filename() == "log")
      return 0;
    if (++call_count < first_failing_call) return 0;
    ++failure_count;
    return ENOSPC;
  }
};

TEST_P(ServiceCrash, FailedSnapshotLeavesNoFilesAndTrainingContinues) {
  // The calls of later snapshots repeat those of the first.
  for (int failing_call = 1, snapshot_count = 0; snapshot_count == 0; ++failing_call) {
    const std::string data_directory = get_path(std::to_string(failing_call));
    FullSnapshotDisk disk{failing_call};
    {
      const ShardThread shard(make_service_options(data_directory));
      system_call_hook = std::ref(disk);
      run_increment_steps(shard, 1min);
    }
    system_call_hook = nullptr;
    EXPECT_GT(disk.failure_count, 0);
    const auto names = list_entry_names(data_directory);
    snapshot_count = static_cast<int>(names.size()) - 2;
    if (snapshot_count > 0) {
      EXPECT_THAT(names,
                  testing::ElementsAre("log", "service.lock", testing::StartsWith("snapshot-")));
      EXPECT_TRUE(fs::exists(data_directory + "/" + names.back() + "/gradshard.json"));
      EXPECT_GT(failing_call, 5);
    }
    expect_acknowledged_steps(data_directory);
  }
}

TEST_P(ServiceCrash, LoadIsAcknowledgedOnlyOnceItsSnapshotFits) {
  detail::ServiceOptions options = make_service_options(get_path("data"));
  options.shard.min_log_bytes = 1 << 20;
  options.shard.checkpoint_paths = detail::CheckpointPathResolver(get_path("saved"));
  std::atomic<bool> is_disk_full = false;
  FullSnapshotDisk disk;
  system_call_hook = [&](const SystemCall& call) { return is_disk_full ? disk(call) : 0; };
  {
    const ShardThread shard(options);
    Cluster cluster = Cluster::connect({shard.get_address()}, {.threads = 1});
    const Table table = cluster.table(make_sgd_table_options(1));
    add_to_row(cluster, table, 0, 1);
    cluster.save("a");
    add_to_row(cluster, table, 0, 1);

    is_disk_full = true;
    auto load = std::async(std::launch::async, [&] { cluster.load("a"); });
    wait_until([&] { return disk.failure_count > 1; });
    EXPECT_THAT(RawClient(shard.get_address()).request_status().active_task,
                HasSubstr("disk space"));
    EXPECT_EQ(load.wait_for(0s), std::future_status::timeout);
    is_disk_full = false;
    load.get();
  }
  system_call_hook = nullptr;
  fs::remove_all(get_path("saved"));
  const ShardThread shard(options);
  EXPECT_EQ(read_all_rows(
                Cluster::connect({shard.get_address()}, {.read_only = true}).find_table("items")),
            Floats{1});
}

}  // namespace
}  // namespace gradshard
