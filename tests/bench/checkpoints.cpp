// Compares save and load with a raw write and sync, and a raw read, of the same size.
// Usage: bench_checkpoints EMPTY_DIRECTORY

#include <fcntl.h>
#include <fmt/core.h>
#include <gradshard/gradshard.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <functional>
#include <iostream>
#include <map>
#include <string>
#include <vector>

namespace gs = gradshard;
namespace fs = std::filesystem;

namespace {

constexpr std::int64_t kTableBytes = std::int64_t{1} << 30;
constexpr std::int64_t kChunkBytes = 16 << 20;

double measure_seconds(const std::function<void()>& function) {
  const auto start = std::chrono::steady_clock::now();
  function();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void transfer_raw_file(const fs::path& path, std::byte* memory, bool is_write) {
  const int descriptor = open(path.c_str(), is_write ? O_WRONLY | O_CREAT : O_RDONLY, 0600);
  for (std::int64_t offset = 0; offset < kTableBytes; offset += kChunkBytes) {
    const ssize_t transferred_bytes = is_write ? write(descriptor, memory + offset, kChunkBytes)
                                               : read(descriptor, memory + offset, kChunkBytes);
    if (transferred_bytes != kChunkBytes)
      throw std::runtime_error("incomplete read or write of " + path.string());
  }
  if (is_write) fsync(descriptor);
  close(descriptor);
}

void evict_from_page_cache(const fs::path& directory) {
  for (const auto& entry : fs::recursive_directory_iterator(directory)) {
    const int descriptor = open(entry.path().c_str(), O_RDONLY);
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }
}

/// Returns the times from disk and from the page cache. An untimed first read faults in the cache's
/// memory, which in a virtual machine can cost more than the read itself.
std::pair<double, double> measure_read_seconds(const fs::path& directory,
                                               const std::function<void()>& read) {
  evict_from_page_cache(directory);
  read();
  evict_from_page_cache(directory);
  return {measure_seconds(read), measure_seconds(read)};
}

void run_with_table(int server_count, int thread_count,
                    const std::function<void(gs::Cluster&)>& function) {
  gs::Cluster::run_threads(
      1 + server_count, {.servers = server_count, .threads = thread_count},
      [&](gs::Cluster& cluster) {
        if (!cluster.is_worker()) return void(cluster.serve());
        cluster.table({.name = "items",
                       .rows = kTableBytes / 512,
                       .dim = 64,
                       .optimizer = gs::Adagrad{.initial_accumulator_value = 1}});
        function(cluster);
      });
}

void run_benchmark(const fs::path& directory) {
  const gs::Tensor memory = gs::Tensor::empty({kTableBytes}, gs::DType::byte);
  auto* bytes = memory.mutable_data<std::byte>();
  std::fill_n(bytes, kTableBytes, std::byte{1});
  const fs::path raw_path = directory / "plain";
  const fs::path checkpoint_path = directory / "checkpoint";

  fmt::print(
      "\n| Share of the plain speed | Save | Load, from disk | Load, cached "
      "|\n|---|---|---|---|\n");
  struct Setting {
    const char* name;
    int thread_count;
    int load_server_count;
  };
  for (const Setting& setting :
       {Setting{"1 thread", 1, 0}, {"2 threads", 2, 0}, {"Loaded on 2 shards", 1, 2}}) {
    // Each sample is a fraction of the raw throughput, and the raw seconds.
    std::map<int, std::vector<std::pair<double, double>>> columns;
    const auto add_sample = [&](int column, double raw_seconds, double seconds) {
      columns[column].emplace_back(raw_seconds / seconds, raw_seconds);
    };
    for (int round = 0; round < 3; ++round) {
      fs::remove(raw_path);
      fs::remove_all(checkpoint_path);
      run_with_table(0, setting.thread_count, [&](gs::Cluster& cluster) {
        const double raw_seconds =
            measure_seconds([&] { transfer_raw_file(raw_path, bytes, true); });
        add_sample(0, raw_seconds, measure_seconds([&] { cluster.save(checkpoint_path); }));
      });
      run_with_table(setting.load_server_count, setting.thread_count, [&](gs::Cluster& cluster) {
        const auto [raw_cold, raw_cached] =
            measure_read_seconds(directory, [&] { transfer_raw_file(raw_path, bytes, false); });
        const auto [cold, cached] =
            measure_read_seconds(directory, [&] { cluster.load(checkpoint_path); });
        add_sample(1, raw_cold, cold);
        add_sample(2, raw_cached, cached);
      });
    }
    fmt::print("| {} |", setting.name);
    for (auto& [column, results] : columns) {
      std::ranges::sort(results);
      fmt::print(" {:.0f}% of {:.1f} GB/s |", 100 * results[1].first,
                 kTableBytes / results[1].second / 1e9);
    }
    fmt::print("\n");
  }
}

}  // namespace

int main(int argc, char** argv) try {
  run_benchmark(std::vector<std::string>(argv, argv + argc).at(1));
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
