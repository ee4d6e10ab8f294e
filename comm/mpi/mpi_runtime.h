#pragma once

#include <mutex>

#include "comm/polling.h"

// The state of MPI that all clusters of a process share.

namespace gradshard::detail {

bool is_mpi_running();

/// Collective. MPI cannot cancel its initialization, so if another rank has not started it within
/// `timeout`, or 20 seconds if that is longer, this process prints an error and exits.
void initialize_mpi(int* argc, char*** argv, Timeout timeout);

/// Throws if the launcher has started more tasks than MPI has connected.
void check_launcher_task_count();

/// Throws if MPI's thread level forbids calls from this thread.
void check_mpi_thread();
/// Throws unless a progress thread may call MPI while the program does.
void check_mpi_allows_concurrent_calls();
/// Must be held for each MPI call. It locks nothing under MPI_THREAD_MULTIPLE.
[[nodiscard]] std::unique_lock<std::mutex> lock_mpi();

}  // namespace gradshard::detail
