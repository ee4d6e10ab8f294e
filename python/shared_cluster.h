#pragma once

#include <gradshard/cluster.h>
#include <sys/types.h>

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "python/arrays.h"

namespace gradshard::python {

/// For `ClusterOptions::is_interrupted`: runs Python's signal handlers, and saves any exception.
bool is_interrupted();
/// Rethrows the saved exception, if there is one.
void rethrow_signal_exception();

/// If a signal interrupts a wait in `body`, this throws the signal handler's exception.
auto call_without_gil(const auto& body) {
  try {
    const nb::gil_scoped_release release;
    return body();
  } catch (...) {
    rethrow_signal_exception();
    throw;
  }
}

/// A cluster shared by its Python objects. It serializes calls from threads, and closes at exit.
class SharedCluster {
 public:
  /// If it `can_outlive_python`, it is closed at exit once the process's exit status is known.
  static std::shared_ptr<SharedCluster> create(Cluster cluster, bool can_outlive_python = false);
  /// Initializes MPI if necessary. `communicator` is a Fortran handle; the default is the world.
  static std::shared_ptr<SharedCluster> create_with_mpi(std::optional<int> communicator,
                                                        const ClusterOptions& options);
  /// Closes all clusters, and then finalizes MPI. Neither waits if the program has failed.
  static void close_all();

  explicit SharedCluster(Cluster cluster);
  SharedCluster(const SharedCluster&) = delete;
  SharedCluster& operator=(const SharedCluster&) = delete;
  ~SharedCluster();

  /// Runs `body(cluster, stream)` without the GIL, on PyTorch's current stream.
  auto run_locked(const auto& body) {
    check_owner_process();  // First, because CUDA calls also fail in a forked child.
    Stream stream = get_current_stream(get_last_used_gpu());
    return call_without_gil([&] {
      const ClusterLock lock(*this);
      return body(get_open_cluster(), stream);
    });
  }

  /// It only logs the error of an operation that was never waited for.
  void close(bool has_failed);
  /// A `close(false)` that throws such an error.
  void close_and_check();

 private:
  class ClusterLock {
   public:
    explicit ClusterLock(SharedCluster& owner);
    ClusterLock(const ClusterLock&) = delete;
    ClusterLock& operator=(const ClusterLock&) = delete;
    ~ClusterLock();

   private:
    SharedCluster& owner_;
  };

  void check_owner_process() const;
  Cluster& get_open_cluster();
  void close_with(void (*close_cluster)(Cluster&&));
  void close_or_defer(bool has_failed);

  std::unique_ptr<Cluster> cluster_;
  pid_t process_id_;
  bool can_outlive_python_ = false;
  std::timed_mutex mutex_;
  std::atomic<std::thread::id> lock_holder_;
};

}  // namespace gradshard::python
