#include "python/shared_cluster.h"

#include <unistd.h>

#include <cstdlib>
#include <utility>
#include <vector>

#include "comm/launcher.h"
#include "core/base/shared_library.h"
#include "python/mpi_plugin.h"

namespace gradshard::python {
namespace {

using detail::throw_error;

struct MpiPlugin {
  detail::SharedLibrary library{"libgradshard_python_mpi.so"};
  GRADSHARD_IMPORT(gradshard_join_mpi);
  GRADSHARD_IMPORT(gradshard_stop_mpi);
  pid_t process_id = getpid();
};

// These are guarded by the GIL.
std::optional<MpiPlugin> mpi_plugin;
std::vector<std::weak_ptr<SharedCluster>> registered_clusters;
std::vector<std::unique_ptr<Cluster>> clusters_to_close;

thread_local std::exception_ptr signal_exception;

// A failed process must not close gracefully, which waits for the other ranks or ends a service's
// job. Python's atexit does not receive the status of `sys.exit(1)`, but the C library's on_exit
// does.
void close_with_exit_status(int exit_status, void* /*argument*/) {
  if (exit_status != 0) {
    for (const auto& cluster : clusters_to_close) std::move(*cluster).abandon();
  }
  // Closing may apply a step, whose kernels use thread-local buffers. `exit` has already destroyed
  // this thread's.
  if (!clusters_to_close.empty()) std::thread([] { clusters_to_close.clear(); }).join();
  if (exit_status == 0 && mpi_plugin && mpi_plugin->process_id == getpid())
    mpi_plugin->gradshard_stop_mpi();
}

}  // namespace

bool is_interrupted() {
  if (Py_IsInitialized() == 0) return false;
  const nb::gil_scoped_acquire gil;
  if (!signal_exception && PyErr_CheckSignals() != 0)
    signal_exception = std::make_exception_ptr(nb::python_error());
  return signal_exception != nullptr;
}

void rethrow_signal_exception() {
  if (signal_exception) std::rethrow_exception(std::exchange(signal_exception, nullptr));
}

std::shared_ptr<SharedCluster> SharedCluster::create(Cluster cluster, bool can_outlive_python) {
  auto shared_cluster = std::make_shared<SharedCluster>(std::move(cluster));
  shared_cluster->can_outlive_python_ = can_outlive_python;
  std::erase_if(registered_clusters, [](const auto& other) { return other.expired(); });
  registered_clusters.push_back(shared_cluster);
  return shared_cluster;
}

std::shared_ptr<SharedCluster> SharedCluster::create_with_mpi(std::optional<int> communicator,
                                                              const ClusterOptions& options) {
  detail::check_not_started_by_torchrun();  // First, as MPI may not be installed.
#ifndef GRADSHARD_HAS_MPI
  throw_error<Error>(
      "this gradshard was built without MPI: install Open MPI, then reinstall gradshard");
#endif
  if (!mpi_plugin) {
    nb::module_::import_("gradshard._nccl").attr("select_packaged_library")();
    mpi_plugin.emplace();
  }
  std::optional<Cluster> cluster;
  const bool owns_mpi = call_without_gil(
      [&] { return mpi_plugin->gradshard_join_mpi(communicator, options, cluster); });
  return create(std::move(*cluster), owns_mpi);
}

void SharedCluster::close_all() {
  const bool has_failed = nb::hasattr(nb::module_::import_("sys"), "last_value") &&
                          !nb::hasattr(nb::module_::import_("sys"), "ps1");
  for (const auto& weak_cluster : std::exchange(registered_clusters, {})) {
    if (const auto shared_cluster = weak_cluster.lock()) shared_cluster->close_or_defer(has_failed);
  }
  on_exit(close_with_exit_status, nullptr);
}

void SharedCluster::close_or_defer(bool has_failed) {
  // With a frame, the interpreter is not shutting down. multiprocessing runs the atexit callbacks
  // in that way, and then skips those of the C library.
  const bool is_deferred = can_outlive_python_ && PyEval_GetFrame() == nullptr;
  if (has_failed || !is_deferred || process_id_ != getpid()) return close(has_failed);
  auto cluster = call_without_gil([&] {
    const ClusterLock lock(*this);
    return std::move(cluster_);
  });
  if (cluster) clusters_to_close.push_back(std::move(cluster));
}

SharedCluster::SharedCluster(Cluster cluster)
    : cluster_(std::make_unique<Cluster>(std::move(cluster))), process_id_(getpid()) {}

SharedCluster::~SharedCluster() {
  const bool is_failing = PyErr_Occurred() != nullptr;
  const nb::error_scope error_guard;
  try {
    close_or_defer(is_failing);
  } catch (const std::exception&) {
    PyErr_SetInterrupt();  // Only Ctrl-C throws here, and a destructor cannot propagate it.
  }
}

void SharedCluster::close(bool has_failed) {
  if (has_failed) return close_with([](Cluster&& cluster) { std::move(cluster).abandon(); });
  close_with([](Cluster&& cluster) { const Cluster destroyed(std::move(cluster)); });
}

void SharedCluster::close_and_check() {
  close_with([](Cluster&& cluster) { std::move(cluster).close(); });
}

void SharedCluster::close_with(void (*close_cluster)(Cluster&&)) {
  if (process_id_ != getpid()) return;  // A thread of the parent may have held the lock.
  call_without_gil([&] {
    const ClusterLock lock(*this);
    if (const std::unique_ptr<Cluster> cluster = std::move(cluster_))
      close_cluster(std::move(*cluster));
  });
  rethrow_signal_exception();
}

void SharedCluster::check_owner_process() const {
  if (process_id_ != getpid())
    throw_error("a cluster cannot be used in a forked child of the process that created it");
}

Cluster& SharedCluster::get_open_cluster() {
  if (!cluster_) throw_error("the cluster has been closed");
  return *cluster_;
}

SharedCluster::ClusterLock::ClusterLock(SharedCluster& owner) : owner_(owner) {
  if (owner.lock_holder_ == std::this_thread::get_id())
    throw_error("a signal handler cannot use a cluster during a blocking call; set a flag instead");
  while (!owner.mutex_.try_lock() && !owner.mutex_.try_lock_for(std::chrono::milliseconds(100))) {
    if (is_interrupted())
      throw_error<Error>("interrupted while waiting for another thread to release the cluster");
  }
  owner.lock_holder_ = std::this_thread::get_id();
}

SharedCluster::ClusterLock::~ClusterLock() {
  owner_.lock_holder_ = std::thread::id();
  owner_.mutex_.unlock();
}

}  // namespace gradshard::python
