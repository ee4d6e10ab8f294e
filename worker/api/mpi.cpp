#include <gradshard/mpi.h>
#include <unistd.h>

#include <exception>

#include "comm/launcher.h"
#include "comm/mpi/mpi_runtime.h"
#include "comm/mpi/mpi_transport.h"
#include "worker/api/job_node.h"

namespace gradshard {

Cluster Cluster::mpi(const Communicator& communicator, const ClusterOptions& options) {
  return Cluster(
      detail::create_job_node(options, [&](detail::Timeout timeout, GpuTransport requested) {
        auto transport =
            std::make_unique<detail::MpiTransport>(communicator.handle, timeout, requested);
        if (options.overlap_steps) detail::check_mpi_allows_concurrent_calls();
        return transport;
      }));
}

MpiEnvironment::MpiEnvironment(int& argc, char**& argv, std::chrono::milliseconds timeout) {
  start(&argc, &argv, timeout);
}
MpiEnvironment::MpiEnvironment(std::chrono::milliseconds timeout) {
  start(nullptr, nullptr, timeout);
}

void MpiEnvironment::start(int* argc, char*** argv, std::chrono::milliseconds timeout) {
  int is_initialized = 0;
  MPI_Initialized(&is_initialized);
  if (is_initialized != 0) return;
  detail::initialize_mpi(argc, argv, timeout);
  detail::check_launcher_task_count();
  owner_process_id_ = getpid();
  exceptions_at_start_ = std::uncaught_exceptions();
}

// MPI_Finalize has no timeout, as it waits only for ranks that are still working. Exiting without
// it would make the launcher kill them.
MpiEnvironment::~MpiEnvironment() {
  const bool is_failing =
      std::uncaught_exceptions() > exceptions_at_start_ || detail::MpiTransport::has_lost_peer();
  if (owner_process_id_ == getpid() && detail::is_mpi_running() && !is_failing) MPI_Finalize();
}

bool MpiEnvironment::has_launcher() { return detail::has_launcher(); }
int MpiEnvironment::rank_on_host() { return detail::get_local_rank(); }

}  // namespace gradshard
