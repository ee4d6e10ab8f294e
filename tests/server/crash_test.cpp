// Interrupts or fails a save at every system call that modifies a file, and a load at its reads.

#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <set>

#include "tests/server/fault_injection_disk.h"
#include "tests/support/checkpoint_fixture.h"

namespace gradshard {
namespace {

/// Runs before each `pread`, with its size, and may fail it by returning an errno.
std::function<int(std::size_t)> read_hook;

}  // namespace
}  // namespace gradshard

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name): glibc's are reserved names
extern "C" ssize_t pread(int descriptor, void* buffer, std::size_t size, off_t offset) {
  const int error = gradshard::read_hook ? gradshard::read_hook(size) : 0;
  if (error == 0) return syscall(SYS_pread64, descriptor, buffer, size, offset);
  errno = error;
  return -1;
}

namespace gradshard {
namespace {

/// Each test runs for a checkpoint that is overwritten, and for a series that keeps one checkpoint.
class CheckpointCrash : public CheckpointTest {
 protected:
  void TearDown() override {
    system_call_hook = nullptr;
    read_hook = nullptr;
  }

  /// Saves tables in which every weight equals `version`.
  static void save_version(const std::string& directory, bool is_series, int version,
                           int server_count = 2) {
    Cluster::run_threads(1 + server_count, {.servers = server_count, .threads = 1},
                         [&](Cluster& cluster) {
                           if (!cluster.is_worker()) return void(cluster.serve());
                           for (const char* name : {"a", "b"})
                             cluster.table(make_sgd_table_options(9, 1, name))
                                 .assign_all(Floats(9, static_cast<float>(version)));
                           const SaveOptions options{.blob = std::to_string(version),
                                                     .dense_state = std::to_string(version)};
                           is_series ? void(cluster.save_next(directory, 1, options))
                                     : cluster.save(directory, options);
                         });
  }

  /// Returns 0 if there is no checkpoint.
  static int load_version(const std::string& directory) {
    Cluster cluster = Cluster::local({.threads = 1});
    const std::optional<Loaded> loaded = cluster.load_newest(directory);
    if (!loaded) return 0;
    const int version = std::stoi(loaded->blobs.at(0));
    EXPECT_EQ(loaded->dense_state, std::to_string(version));
    for (const char* name : {"a", "b"})
      EXPECT_THAT(read_all_rows(cluster.find_table(name)), testing::Each(version));
    return version;
  }

  static int count_files(const std::string& directory) {
    return static_cast<int>(std::distance(fs::recursive_directory_iterator(directory), {}));
  }
};
INSTANTIATE_ON_DEVICES(CheckpointCrash, kCpuOnly);

TEST_P(CheckpointCrash, SaveLeavesOldOrNewCheckpointWhenKilledAtAnyCall) {
  for (const bool is_series : {false, true}) {
    const std::string directory = get_path(is_series ? "series" : "single");
    std::set<int> loaded_versions;
    save_version(directory, is_series, 1);
    const int expected_file_count = count_files(directory);
    for (int fault_index = 1, status = SIGKILL; status != 0; ++fault_index) {
      const pid_t child = fork();
      if (child == 0) {
        system_call_hook = [call_count = 0, fault_index](const SystemCall&) mutable {
          return ++call_count == fault_index ? raise(SIGKILL) : 0;
        };
        save_version(directory, is_series, 2);
        _exit(0);
      }
      waitpid(child, &status, 0);
      ASSERT_THAT(status, testing::AnyOf(0, SIGKILL));
      if (status != 0) loaded_versions.insert(load_version(directory));
      save_version(directory, is_series, 1);
      EXPECT_EQ(count_files(directory), expected_file_count)
          << "after a kill at call " << fault_index;
    }
    EXPECT_EQ(loaded_versions, (std::set{1, 2}));
  }
}

TEST_P(CheckpointCrash, SaveThrowsAndKeepsOldCheckpointWhenDiskIsFull) {
  for (const bool is_series : {false, true}) {
    const std::string directory = get_path(is_series ? "series" : "single");
    int failure_count = 0;
    for (int call_count = 1, fault_index = 1; call_count >= fault_index - 1; ++fault_index) {
      save_version(directory, is_series, 1);
      FullDisk disk{.first_failing_call = fault_index};
      system_call_hook = std::ref(disk);
      const auto has_renamed = [&] { return disk.rename_count == (is_series ? 2 : 1); };
      try {
        save_version(directory, is_series, 2);
        EXPECT_TRUE(has_renamed());
      } catch (const FileError& error) {
        EXPECT_THAT(error.what(), AllOf(HasSubstr(directory), HasSubstr("No space left")));
        ++failure_count;
      }
      system_call_hook = nullptr;
      call_count = disk.call_count;
      EXPECT_EQ(load_version(directory), has_renamed() ? 2 : 1)
          << "with a failure at call " << fault_index;
    }
    EXPECT_GT(failure_count, 10);
  }
}

TEST_P(CheckpointCrash, SaveLeavesNoFileWhenAnyWriteFails) {
  for (const bool is_series : {false, true}) {
    const std::string directory = get_path(is_series ? "series" : "single");
    save_version(directory, is_series, 1, 0);
    const int expected_file_count = count_files(directory);
    for (int fault_index = 1; fault_index <= 5; ++fault_index) {  // The fifth is the manifest.
      system_call_hook = [write_count = 0, fault_index](const SystemCall& call) mutable {
        return call.name == "pwrite" && ++write_count >= fault_index ? ENOSPC : 0;
      };
      EXPECT_THROW(save_version(directory, is_series, 2, 0), FileError);
      system_call_hook = nullptr;
      EXPECT_EQ(count_files(directory), expected_file_count);
    }
  }
}

TEST_P(CheckpointCrash, SaveNextReadsNoMoreWhenMoreCheckpointsAreKept) {
  const auto count_reads = [&](int keep_count) {
    Cluster cluster = Cluster::local({.threads = 1});
    const std::string series = get_path(std::to_string(keep_count));
    for (int i = 0; i <= keep_count; ++i) cluster.save_next(series, keep_count);
    int read_count = 0;
    read_hook = [&](std::size_t) { return ++read_count, 0; };
    cluster.save_next(series, keep_count);
    read_hook = nullptr;
    return read_count;
  };
  EXPECT_EQ(count_reads(20), count_reads(2));
}

/// A checkpoint whose rows are the only reads of `kRowBytes`.
class CheckpointReads : public CheckpointCrash {
 protected:
  static constexpr std::size_t kRowBytes = 4 * 777L;

  void SetUp() override {
    Cluster cluster = Cluster::local({.threads = 1});
    cluster.table(make_sgd_table_options(777)).assign_all(Floats(777, 1));
    cluster.save(get_path("c"));
  }
  /// `hook` gets the number of each read of the rows, from 1.
  void set_row_read_hook(const std::function<int(int)>& hook) {
    row_read_count = 0;
    read_hook = [this, hook](std::size_t size) {
      return size == kRowBytes ? hook(++row_read_count) : 0;
    };
  }

  std::atomic<int> row_read_count = 0;
};
INSTANTIATE_ON_DEVICES(CheckpointReads, kCpuOnly);

TEST_P(CheckpointReads, LoadReadsTableOnceIfItCreatesIt) {
  set_row_read_hook([](int) { return 0; });
  Cluster::local({.threads = 1}).load(get_path("c"));
  EXPECT_EQ(row_read_count, 1);
}

TEST_P(CheckpointReads, LoadSucceedsWhenCheckpointIsRemovedDuringVerification) {
  Cluster cluster = Cluster::local({.threads = 1});
  const Table table = cluster.table(make_sgd_table_options(777));
  set_row_read_hook([&](int) { return fs::remove_all(get_path("c")), 0; });
  cluster.load(get_path("c"));
  EXPECT_THAT(read_all_rows(table), testing::Each(1));
}

TEST_P(CheckpointReads, TableIsUnusableWhenReadFailsAfterVerification) {
  Cluster cluster = Cluster::local({.threads = 1});
  const Table table = cluster.table(make_sgd_table_options(777));
  set_row_read_hook([](int number) { return number == 2 ? EIO : 0; });
  EXPECT_THROW(cluster.load(get_path("c")), FileError);
  const std::vector<std::function<void()>> operations{
      [&] { read_all_rows(table); }, [&] { table.push(make_selected_rows({}, {}, 777)); },
      [&] { table.assign_all({}); }, [&] { cluster.save(get_path("c")); },
      [&] { cluster.load(get_path("c"), {.weights_only = true}); }};
  for (const auto& operation : operations)
    EXPECT_THAT(get_error_message(operation), HasSubstr("is partially loaded"));
  cluster.load(get_path("c"));
  EXPECT_THAT(read_all_rows(table), testing::Each(1));
}

TEST_P(CheckpointCrash, CompletedSaveSurvivesPowerFailureAtAnyCall) {
  for (const bool is_series : {false, true}) {
    const std::string root = get_path(is_series ? "series" : "single");
    fs::create_directory(root);
    FaultInjectionDisk disk;
    int saved_version = 0;
    const auto check_crash_states = [&] {
      for (unsigned persisted_depth_mask = 0; persisted_depth_mask < 32;
           persisted_depth_mask += is_series ? 1 : 2) {
        disk.write_crash_state(root, get_path("crash-state"), persisted_depth_mask);
        EXPECT_THAT(load_version(get_path("crash-state/new/c")),
                    testing::AnyOf(saved_version, saved_version + 1))
            << persisted_depth_mask;
        fs::remove_all(get_path("crash-state"));
      }
    };
    const auto hook = [&](const SystemCall& call) {
      if (call.name != "pwrite") check_crash_states();
      if (call.name == "fsync") disk.record_sync(call.descriptor);
      return 0;
    };
    for (const int version : {1, 2}) {
      system_call_hook = hook;
      save_version(root + "/new/c", is_series, version, 0);
      system_call_hook = nullptr;
      saved_version = version;
      check_crash_states();
    }
  }
}

}  // namespace
}  // namespace gradshard
