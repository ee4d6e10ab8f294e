// A separate executable, because it replaces operator new to count allocations.

#include <array>
#include <cstdlib>
#include <fstream>
#include <new>
#include <numeric>

#include "tests/support/cluster_fixture.h"
#include "tests/support/processes.h"

namespace {

thread_local std::int64_t allocation_count = 0;

}  // namespace

// ASan's quarantine and its fake stacks, which it touches gradually, would count as our memory.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming,misc-use-internal-linkage)
extern "C" const char* __asan_default_options() {
  return "quarantine_size_mb=0:thread_local_quarantine_size_kb=0:detect_stack_use_after_return=0";
}

void* operator new(std::size_t bytes, std::align_val_t alignment) {
  ++allocation_count;
  void* block = nullptr;
  const std::size_t boundary = std::max(static_cast<std::size_t>(alignment), sizeof(void*));
  if (posix_memalign(&block, boundary, bytes) != 0) throw std::bad_alloc();
  return block;
}
void* operator new(std::size_t bytes) { return operator new(bytes, std::align_val_t{16}); }
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(block);
}

namespace gradshard {
namespace {

using ClusterMemory = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterMemory, kCpuAndGpu, threads, mpi);

// Every library allocation, on any device, has a handle on the heap, so all of them are counted.
TEST_P(ClusterMemory, SteadyStateStepDoesNotAllocate) {
  for (const RankCounts& ranks : {RankCounts{1, 0}, {2, 0}, {2, 2}}) {
    run_cluster(ranks, [](Cluster& cluster) {
      Random random(cluster.rank());
      TableOptions options = make_sgd_table_options(5000, 8);
      options.optimizer = Adam{};
      const Table table = cluster.table(options);
      const Table other_table = cluster.table(make_sgd_table_options(50, 3, "other"));
      std::vector<Tensor> batches(7);
      for (Tensor& batch : batches) batch = make_ids(random.draw_skewed_ids(500, 5000));
      const Tensor other_ids = make_ids({1, 2, 1});
      const Tensor gradients = make_matrix(random.draw_floats(500L * 8), 8);
      const auto run_steps = [&](int step_count) {
        for (int step = 0; step < step_count; ++step) {
          const Tensor& batch = batches[step % batches.size()];
          const Found found = cluster.lookup({{table, batch}, {other_table, other_ids}});
          cluster.step(found, {gradients, found.values(1)});
          table.push(table.lookup_async(batch).wait(), gradients);
          table.push(SelectedRows(batch, gradients, 5000));
          cluster.step_async().wait();
        }
      };
      // The number of in-flight messages depends on timing, so a rank with peers may
      // reach its peak in any step. That step allocates a few more buffers.
      run_steps(50);
      std::array<std::int64_t, 8> counts{};
      for (std::int64_t& count : counts) {
        const std::int64_t before = allocation_count;
        run_steps(25);
        count = allocation_count - before;
      }
      EXPECT_THAT(counts, testing::Contains(0));
      EXPECT_LE(std::reduce(counts.begin(), counts.end()), cluster.workers() == 1 ? 0 : 16);
    });
  }
}

TEST_P(ClusterMemory, RepeatedMergeWithWorkspaceDoesNotAllocate) {
  const SelectedRows input =
      make_selected_rows(Random(1).draw_skewed_ids(900, 99), Floats(900, 1), 99);
  Workspace workspace;
  input.merge({.workspace = &workspace});
  const std::int64_t before = allocation_count;
  input.merge({.workspace = &workspace});
  EXPECT_EQ(allocation_count, before);
}

using ResidentMemory = ClusterTest;
INSTANTIATE_ON_DEVICES(ResidentMemory, kCpuOnly);

TEST_P(ResidentMemory, DoesNotGrowOver10000Steps) {
  run_cluster({1, 1}, [](Cluster& cluster) {
    Random random(1);
    const Table table = cluster.table({.name = "items", .rows = 1000, .dim = 16});
    const Tensor ids = random.draw_uniform_ids(500, 1000);
    std::int64_t bytes_at_step_100 = 0;
    for (int step = 1; step <= 10'000; ++step) {
      const Found found = table.lookup(ids.slice(0, random.draw_index(500)));
      cluster.step_async(found, found.values());
      if (step == 100) bytes_at_step_100 = read_process_status_bytes("RssAnon");
    }
    EXPECT_LT(read_process_status_bytes("RssAnon") - bytes_at_step_100, 256 << 10);
  });
}

// The bound per rank: its tables, four times the gradient bytes that it sends or receives, 48 bytes
// per id, and 64 MB. Here all ranks are in one process and share one 64 MB term.
TEST_P(ResidentMemory, StepStaysWithinDocumentedBound) {
  constexpr std::int64_t kRowCount = 1 << 20;
  constexpr std::int64_t kDim = 32;
  constexpr std::int64_t kIdCount = 400'000;
  const Tensor ids = Random(1).draw_uniform_ids(kIdCount, kRowCount);
  const Tensor out = Floats(kIdCount * kDim, 1);
  const std::int64_t sent_bytes =
      SelectedRows(ids, out.reshape({kIdCount, kDim}), kRowCount).merge().values().bytes();
  for (const int server_count : {0, 1, 3}) {
    std::ofstream("/proc/self/clear_refs") << 5;  // Resets the peak.
    const std::int64_t before = read_process_status_bytes("VmRSS");
    run_cluster({1, server_count}, [&](Cluster& cluster) {
      const Table table =
          cluster.table({.name = "items", .rows = kRowCount, .dim = kDim, .optimizer = Adam{}});
      for (std::int64_t id_count = kIdCount / 10; id_count <= kIdCount; id_count += kIdCount / 10) {
        const Tensor output_slice = out.slice(0, id_count * kDim);
        table.push(table.lookup(ids.slice(0, id_count), {.out = output_slice}), output_slice);
        cluster.step();
      }
    });
    const std::int64_t endpoint_count = server_count > 0 ? 2 : 1;
    EXPECT_LT(
        read_process_status_bytes("VmHWM") - before,
        3 * kRowCount * kDim * 4 + endpoint_count * (4 * sent_bytes + 48 * kIdCount) + 64'000'000);
  }
}

TEST_P(ResidentMemory, HashedTableOverheadIsAtMost32BytesPerKeyWhileGrowing) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "AddressSanitizer's memory would be counted";
#endif
  Cluster cluster = Cluster::local({.threads = 1});
  const Table table = cluster.table({.name = "items", .dim = 2, .hashed = Hashed{}});
  const Table evicting_table =
      cluster.table({.name = "evicting", .dim = 2, .hashed = Hashed{.evict_after = 1}});
  const Tensor gradients = make_matrix(Floats(100'000, 1), 2);
  write_file("/proc/self/clear_refs", "5");  // Resets the peak.
  std::int64_t before = 0;
  Ids keys(50'000);
  for (std::int64_t count = 0; count < 8'000'000; count += std::ssize(keys)) {
    std::ranges::iota(keys, count);
    cluster.step(cluster.lookup({{table, make_ids(keys)}, {evicting_table, make_ids(keys)}}),
                 {gradients, gradients});
    if (count == 200'000) before = read_process_status_bytes("VmRSS");
    constexpr std::int64_t kPartialPageBytes = 10 << 20;
    if (before > 0)
      ASSERT_LT(read_process_status_bytes("VmHWM") - before, count * (32 + 8) + kPartialPageBytes);
  }
}

TEST_P(ResidentMemory, UntouchedRowsOfZerosTakeNoMemoryAfterStepsSavesAndLoads) {
  constexpr std::int64_t kRowCount = 600'000;
  constexpr std::int64_t kDim = 32;
  constexpr std::int64_t kMaxBytes = 48 << 20;  // With a load's buffers. The weights have 73 MiB.
  const TemporaryDirectory directory;
  const Ids ids = Random(1).draw_uniform_ids(300, kRowCount);
  const Floats gradients(ids.size() * kDim, 1);
  for (const Optimizer& optimizer : {Optimizer(RowwiseAdagrad{}), Optimizer(Ftrl{})}) {
    // A table on which nothing is lazy.
    Cluster reference_cluster = Cluster::local({.threads = 1});
    const Table reference = reference_cluster.table({.name = "items",
                                                     .dim = kDim,
                                                     .optimizer = optimizer,
                                                     .init = Zeros{},
                                                     .hashed = Hashed{}});
    Ids pushed_ids = ids;
    for (const int server_count : {0, 0, 2}) {
      const bool is_first = reference_cluster.steps() == 0;
      // Some rows have been written before, and some are untouched.
      std::ranges::copy(Random(reference_cluster.steps()).draw_uniform_ids(100, kRowCount),
                        pushed_ids.begin());
      reference_cluster.step(reference.lookup(pushed_ids), gradients);
      const std::int64_t before = read_process_status_bytes("RssAnon");
      run_cluster({1, server_count}, [&](Cluster& cluster) {
        const Table table = cluster.table({.name = "items",
                                           .rows = kRowCount,
                                           .dim = kDim,
                                           .optimizer = optimizer,
                                           .init = Zeros{}});
        if (!is_first) cluster.load(directory / "c");
        cluster.step(table.lookup(pushed_ids), gradients);
        if (server_count == 0) cluster.save(directory / "c");
        EXPECT_EQ(read_rows(table, pushed_ids), read_rows(reference, pushed_ids));
        EXPECT_LT(read_process_status_bytes("RssAnon") - before,
                  std::max(1, server_count) * kMaxBytes / (is_first ? 4 : 1));
      });
    }
  }
}

TEST_P(ResidentMemory, MostlyWrittenTableOfZerosRequestsHugePages) {
  constexpr std::int64_t kRowCount = 1 << 17;
  constexpr std::int64_t kTableKiB = kRowCount;
  const auto count_huge_page_kib = [] {  // In the mappings that have the flag of MADV_HUGEPAGE.
    std::ifstream mappings("/proc/self/smaps");
    std::int64_t total = 0;
    std::int64_t size = 0;
    for (std::string line; std::getline(mappings, line);) {
      if (line.starts_with("Size:")) size = std::stoll(line.substr(5));
      if (line.starts_with("VmFlags:") && line.contains(" hg")) total += size;
    }
    return total;
  };
  const std::int64_t before = count_huge_page_kib();
  Cluster cluster = Cluster::local({.threads = 1});
  const Table table =
      cluster.table({.name = "items", .rows = kRowCount, .dim = 256, .init = Zeros{}});
  Random random(1);
  const Floats gradients(1000L * 256, 1);
  for (int step = 0; step < 40; ++step) {
    cluster.step(table.lookup(random.draw_uniform_ids(1000, kRowCount)), gradients);
    if (step == 10) EXPECT_LT(count_huge_page_kib() - before, kTableKiB / 8);
  }
  EXPECT_GE(count_huge_page_kib() - before, kTableKiB);
}

TEST_P(ResidentMemory, EvictedRowsAreFreedWhenChargesAreRecounted) {
  constexpr std::int64_t kDim = 1 << 12;
  const TemporaryDirectory directory;
  Cluster cluster = Cluster::local({.threads = 1});
  const Table table = cluster.table({.name = "items",
                                     .dim = kDim,
                                     .optimizer = Sgd{1},
                                     .init = Zeros{},
                                     .hashed = Hashed{.evict_after = 64}});
  const Floats gradients(64 * kDim, -1);
  Ids keys(64);
  for (std::int64_t step = 0; step < 128; ++step) {  // The table reaches 64 MiB.
    std::ranges::iota(keys, std::min<std::int64_t>(step, 63) * 64);
    cluster.step(table.lookup(keys), gradients);
  }
  const std::int64_t before = read_process_status_bytes("RssAnon");
  cluster.save(directory / "c");
  EXPECT_GT(before - read_process_status_bytes("RssAnon"), 48 << 20);
  EXPECT_THAT(read_rows(table, {keys.back()}), testing::Each(65));
}

TEST_P(ResidentMemory, LoadStaysWithin256MBOfTableSize) {
  constexpr std::int64_t kTableBytes = 400 << 20;
  const TemporaryDirectory directory;
  const TableOptions options{.name = "items",
                             .rows = kTableBytes / 256,
                             .dim = 32,
                             .optimizer = Adagrad{},
                             .init = Zeros{}};
  run_cluster({1, 2}, [&](Cluster& cluster) {
    cluster.table(options);
    cluster.save(directory / "c");
  });
  // The bound is 256 MB per shard. Here it applies to the sum over all shards.
  for (const int server_count : {2, 1, 3}) {
    std::ofstream("/proc/self/clear_refs") << 5;
    const std::int64_t before = read_process_status_bytes("VmRSS");
    run_cluster({1, server_count}, [&](Cluster& cluster) { cluster.load(directory / "c"); });
    EXPECT_LT(read_process_status_bytes("VmHWM") - before, kTableBytes + 256'000'000);
  }
}

}  // namespace
}  // namespace gradshard
