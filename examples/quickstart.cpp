// Trains a table so that every element of row i approaches i / 1000. Run it in one process, or
// under mpirun with any number of ranks.
#include <gradshard/mpi.h>

#include <cstdint>
#include <iostream>
#include <random>
#include <vector>

namespace gs = gradshard;

int main(int argc, char** argv) try {
  const gs::MpiEnvironment mpi(argc, argv);
  auto cluster = gs::Cluster::mpi(MPI_COMM_WORLD);  // Every rank trains, and holds a shard.

  constexpr std::int64_t kRowCount = 1000;
  constexpr std::int64_t kDim = 8;
  const auto items = cluster.table(
      {.name = "items", .rows = kRowCount, .dim = kDim, .optimizer = gs::Adagrad{.lr = 0.5}});

  std::mt19937 random(cluster.rank());
  std::vector<std::int64_t> ids(256);
  std::vector<float> gradients(ids.size() * kDim);
  for (int step = 0; step < 200; ++step) {
    for (auto& id : ids) id = std::uniform_int_distribution<std::int64_t>(0, kRowCount - 1)(random);

    const gs::Found found = items.lookup(ids);  // One row for each id.
    const auto* rows = found.values().data<float>();
    for (std::size_t i = 0; i < gradients.size(); ++i) {  // The gradient of the squared error.
      gradients[i] = rows[i] - static_cast<float>(ids[i / kDim]) / kRowCount;
    }

    items.push(found, gradients);  // Merges duplicate ids.
    cluster.step();                // Sums the workers' gradients, and updates each row once.
  }

  const gs::Found learned = items.lookup(std::vector{250, 750});
  if (cluster.rank() == 0) {
    const auto* rows = learned.values().data<float>();
    std::cout.precision(2);
    std::cout << "row 250 is " << rows[0] << ", row 750 is " << rows[kDim] << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
