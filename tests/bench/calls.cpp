// Prints the duration of minimal calls in nanoseconds, which calls.py compares with Python's.

#include <fmt/format.h>
#include <gradshard/gradshard.h>

#include <algorithm>
#include <array>
#include <chrono>

namespace gs = gradshard;

namespace {

void report_call_time(const char* name, const auto& call) {
  constexpr int kCallCount = 5000;
  std::array<double, 9> samples{};
  for (double& sample : samples) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < kCallCount; ++i) call();
    const std::chrono::duration<double, std::nano> elapsed =
        std::chrono::steady_clock::now() - start;
    sample = elapsed.count() / kCallCount;
  }
  std::ranges::sort(samples);
  fmt::print("{}\t{}\n", name, samples[samples.size() / 2]);
}

}  // namespace

int main() try {
  gs::Cluster cluster = gs::Cluster::local({.threads = 1});
  gs::Workspace workspace(1);
  const gs::Table table = cluster.table({.name = "table", .rows = 10, .dim = 4});
  const gs::Tensor ids = std::vector<std::int64_t>{3};
  const gs::Tensor rows(std::vector<float>(4), {1, 4});
  const gs::Found found = table.lookup(ids);
  const gs::SelectedRows gradient(ids, rows, 10);
  const gs::RaggedTensor bags({std::vector{0, 1}}, ids);

  report_call_time("lookup", [&] { table.lookup(ids); });
  report_call_time("lookup with out", [&] { table.lookup(ids, {.out = rows}); });
  report_call_time("pool", [&] { table.pool(bags); });
  report_call_time("fused step", [&] { cluster.step(found, rows); });
  report_call_time("push and step", [&] {
    table.push(found, rows);
    cluster.step();
  });
  report_call_time("merge", [&] { gradient.merge({.workspace = &workspace}); });
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
