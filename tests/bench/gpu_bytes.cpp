// Runs two pooled lookups and SGD steps on `dlrm`, so that a profiler or simulator can count the
// bytes of the second. Prints the minimum number of bytes that a step must move.

#include <fmt/format.h>
#include <gradshard/gradshard.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <random>
#include <set>
#include <vector>

namespace gs = gradshard;

namespace {

constexpr int kTableCount = 26;
constexpr std::int64_t kDim = 32;
constexpr std::int64_t kBagCount = 4096;

std::vector<std::int64_t> draw_zipf_ids(std::int64_t id_count, std::int64_t row_count,
                                        std::mt19937_64& random) {
  constexpr std::int64_t kScatteringPrime = 2'654'435'761;
  std::discrete_distribution<std::int64_t> rank(row_count, 0, static_cast<double>(row_count),
                                                [](double x) { return std::pow(x + 0.5, -1.05); });
  std::vector<std::int64_t> ids(id_count);
  for (std::int64_t& id : ids) id = rank(random) * kScatteringPrime % row_count;
  return ids;
}

}  // namespace

int main() try {
  const gs::Device gpu = gs::Device::cuda();
  auto cluster = gs::Cluster::local();
  std::mt19937_64 random(1);
  std::vector<gs::TableBags> parts;
  std::int64_t min_bytes = 0;
  for (int index = 0; index < kTableCount; ++index) {
    const auto row_count = static_cast<std::int64_t>(10 * std::pow((1 << 22) / 10.0, index / 25.0));
    std::vector<std::int32_t> splits{0};
    while (std::ssize(splits) <= kBagCount) splits.push_back(splits.back() + random() % 21);
    const auto ids = draw_zipf_ids(splits.back(), row_count, random);
    const gs::Table table = cluster.table({.name = std::to_string(index),
                                           .rows = row_count,
                                           .dim = kDim,
                                           .init = gs::Zeros{},
                                           .device = gpu});
    parts.push_back(
        {table, gs::RaggedTensor({gs::Tensor(splits).to(gpu)}, gs::Tensor(ids).to(gpu))});
    // The ids, the output and its gradient; and each distinct row: read, read again and written.
    const std::int64_t distinct_count = std::ssize(std::set(ids.begin(), ids.end()));
    min_bytes += 8 * std::ssize(ids) + 4 * std::ssize(splits) +
                 4 * kDim * (2 * kBagCount + 3 * distinct_count);
  }
  for (int step = 1; step <= 2; ++step) {
    fmt::print(stderr, "step {}\n", step);
    const gs::Found found = cluster.pool(parts);
    std::vector<gs::Tensor> gradients(kTableCount);
    for (int index = 0; index < kTableCount; ++index) gradients[index] = found.values(index);
    cluster.step(found, gradients);
  }
  fmt::print(stderr, "a step must move {} bytes\n", min_bytes);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
