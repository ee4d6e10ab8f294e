#include "python/mpi_plugin.h"

#include <gradshard/mpi.h>

#include <utility>

namespace {

// A raw pointer, because a failed rank must not wait for the others in MPI_Finalize.
gradshard::MpiEnvironment* environment = nullptr;

}  // namespace

bool gradshard_join_mpi(const std::optional<int>& communicator,
                        const gradshard::ClusterOptions& options,
                        std::optional<gradshard::Cluster>& cluster) {
  int is_initialized = 0;
  MPI_Initialized(&is_initialized);
  if (is_initialized == 0) environment = new gradshard::MpiEnvironment(options.timeout);
  cluster =
      gradshard::Cluster::mpi(communicator ? MPI_Comm_f2c(*communicator) : MPI_COMM_WORLD, options);
  return environment != nullptr;
}

void gradshard_stop_mpi() { delete std::exchange(environment, nullptr); }
