#include "comm/mpi/mpi_runtime.h"

#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>

#include "comm/launcher.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

int get_thread_level() {
  static const int thread_level = [] {
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    return level;
  }();
  return thread_level;
}

}  // namespace

bool is_mpi_running() {
  int is_initialized = 0;
  int is_finalized = 0;
  MPI_Initialized(&is_initialized);
  MPI_Finalized(&is_finalized);
  return is_initialized != 0 && is_finalized == 0;
}

void initialize_mpi(int* argc, char*** argv, Timeout timeout) {
  check_not_started_by_torchrun();
  // A timeout that suits a step can be shorter than the differences between the ranks' start times.
  timeout = std::clamp<Timeout>(timeout, std::chrono::seconds(20), std::chrono::years(1));
  std::promise<void> has_returned;
  // Its destructor joins. std::jthread would make the wheel require GCC 16's libstdc++.
  [[maybe_unused]] const auto watchdog =
      std::async(std::launch::async, [timeout, result = has_returned.get_future()] {
        if (result.wait_for(timeout) == std::future_status::ready) return;
        fmt::print(
            stderr,
            "gradshard: MPI_Init timed out after {} s: not every rank of the job has started MPI\n",
            get_seconds(timeout));
        std::_Exit(EXIT_FAILURE);
      });
  int provided_level = 0;
  const int status = MPI_Init_thread(argc, argv, MPI_THREAD_MULTIPLE, &provided_level);
  has_returned.set_value();
  if (status != MPI_SUCCESS) throw_error<Error>("MPI_Init_thread failed with status {}", status);
}

// MPI_COMM_WORLD can be larger: it spans all components of a heterogeneous Slurm job.
void check_launcher_task_count() {
  check_not_started_by_torchrun();
  const LauncherVariable task_count = get_launcher_task_count();
  const auto lock = lock_mpi();
  int rank_count = 0;
  MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
  if (task_count.value <= rank_count) return;
  throw_error<Error>(
      "the launcher started {0} tasks ({1}={0}), but MPI_COMM_WORLD has size {2}, so they would "
      "train "
      "independently; use srun --mpi=pmix, or the mpirun of the MPI that gradshard was built with",
      task_count.value, task_count.name, rank_count);
}

void check_mpi_thread() {
  if (get_thread_level() >= MPI_THREAD_SERIALIZED) return;
  int is_main_thread = 0;
  MPI_Is_thread_main(&is_main_thread);
  if (is_main_thread != 0) return;
  throw_error(
      "MPI was initialized with {}, which allows no calls from this thread; pass "
      "MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE to MPI_Init_thread",
      get_thread_level() == MPI_THREAD_SINGLE ? "MPI_THREAD_SINGLE" : "MPI_THREAD_FUNNELED");
}

void check_mpi_allows_concurrent_calls() {
  if (get_thread_level() == MPI_THREAD_MULTIPLE) return;
  throw_error(
      "Cluster::mpi: overlap_steps requires MPI_THREAD_MULTIPLE, but MPI was initialized with "
      "thread level {}",
      get_thread_level());
}

std::unique_lock<std::mutex> lock_mpi() {
  static std::mutex mutex;
  if (get_thread_level() == MPI_THREAD_MULTIPLE) return {};
  return std::unique_lock(mutex);
}

}  // namespace gradshard::detail
