#pragma once

#include <gradshard/gradshard.h>
#include <mpi.h>

#include <chrono>

namespace gradshard {

struct Communicator {
  Communicator(MPI_Comm handle) : handle(handle) {}

  MPI_Comm handle;
};

/// Starts MPI unless it is running, and then finalises it on destruction. It skips that during
/// stack unwinding, or if a peer was lost: MPI would wait forever, whereas `mpirun` ends a job in
/// which one process has exited.
class MpiEnvironment {
 public:
  /// Throws if MPI cannot connect the tasks that the launcher has started. If another rank has not
  /// started MPI within `timeout`, or 20 seconds if that is longer, the process exits with an
  /// error.
  MpiEnvironment(int& argc, char**& argv,
                 std::chrono::milliseconds timeout = ClusterOptions().timeout);
  MpiEnvironment() : MpiEnvironment(ClusterOptions().timeout) {}
  explicit MpiEnvironment(std::chrono::milliseconds timeout);
  MpiEnvironment(const MpiEnvironment&) = delete;
  MpiEnvironment& operator=(const MpiEnvironment&) = delete;
  ~MpiEnvironment();

  // These two can be called before MPI is started.
  /// Whether `mpirun` or `srun` started this process, or `torchrun` as one of several.
  static bool has_launcher();
  /// This process's rank among its job's processes on this host, for selecting a GPU; 0 without a
  /// launcher.
  static int rank_on_host();

 private:
  void start(int* argc, char*** argv, std::chrono::milliseconds timeout);

  int owner_process_id_ = 0;  // 0 unless this object has started MPI.
  int exceptions_at_start_ = 0;
};

}  // namespace gradshard
