#pragma once

#include <gradshard/cluster.h>

#include <optional>

// The package loads this library on the first `Cluster.mpi` call. No other part requires MPI.

extern "C" {

/// Initializes MPI if necessary. `communicator` is a Fortran handle; the default is the world.
/// Returns whether this library initialized MPI.
bool gradshard_join_mpi(const std::optional<int>& communicator,
                        const gradshard::ClusterOptions& options,
                        std::optional<gradshard::Cluster>& cluster);

/// Finalizes MPI if `gradshard_join_mpi` initialized it.
void gradshard_stop_mpi();
}
