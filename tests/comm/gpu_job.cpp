// An mpirun job that runs one step on a GPU table, with a GPU for each rank.

#include <gradshard/mpi.h>

#include <chrono>
#include <iostream>
#include <vector>

namespace gs = gradshard;

int main(int argc, char** argv) try {
  const gs::MpiEnvironment mpi(argc, argv);
  gs::set_cuda_device(gs::MpiEnvironment::rank_on_host());
  MPI_Barrier(MPI_COMM_WORLD);  // Starting CUDA may take longer than the timeout.
  auto cluster = gs::Cluster::mpi(MPI_COMM_WORLD, {.timeout = std::chrono::seconds(6)});
  const gs::Table table = cluster.table({.name = "items",
                                         .rows = 2,
                                         .dim = 1,
                                         .optimizer = gs::Sgd{.lr = 1},
                                         .init = gs::Zeros{},
                                         .device = gs::Device::cuda()});
  const std::vector ids{0, 1};
  cluster.step(table.lookup(ids), std::vector<float>{1, 2});
  const auto weights = table.lookup(ids).values().to_vector<float>();
  if (cluster.rank() == 0)
    std::cout << "the weights are " << weights[0] << ", " << weights[1] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
