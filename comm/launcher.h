#pragma once

#include <charconv>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <string_view>

#include "core/base/throw_error.h"

// The environment that `mpirun`, `srun` or `torchrun` sets, which is readable before MPI is
// initialized.

namespace gradshard::detail {

struct LauncherVariable {
  const char* name = nullptr;
  int value = 0;
};

/// The first of `names` that is set to an integer, or else a value of 0.
inline LauncherVariable find_launcher_variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* text = std::getenv(name);
    int value = 0;
    if (text != nullptr && std::from_chars(text, text + std::strlen(text), value).ec == std::errc())
      return {name, value};
  }
  return {};
}

/// Slurm's count comes last, because under `mpirun` it is that of MPI's daemons. SLURM_NTASKS would
/// also be set in a batch script, which is a single process.
inline LauncherVariable get_launcher_task_count() {
  return find_launcher_variable(
      {"OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"});
}

inline std::string_view get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

inline bool has_mpi_launcher() {
  // Without a launcher, the MPI_Init of Open MPI 4 or 5 sets PMIX_RANK itself, and one of these.
  const bool is_singleton = get_environment_variable("OMPI_MCA_ess") == "singleton" ||
                            get_environment_variable("PMIX_NAMESPACE").starts_with("singleton");
  return (std::getenv("PMIX_RANK") != nullptr && !is_singleton) ||
         std::getenv("PMI_RANK") != nullptr || get_launcher_task_count().value > 1;
}

/// The process count of `torchrun`, or of a launcher that sets its variables; 0 if there is none.
/// `srun` may have started `torchrun`, and a program under `mpirun` may set WORLD_SIZE for PyTorch.
inline int get_torchrun_process_count() {
  const bool is_torchrun = std::getenv("TORCHELASTIC_RUN_ID") != nullptr ||
                           (std::getenv("LOCAL_RANK") != nullptr && !has_mpi_launcher());
  return is_torchrun ? find_launcher_variable({"WORLD_SIZE"}).value : 0;
}

/// Also true for a launcher that MPI cannot use, so that its tasks do not train independently.
inline bool has_launcher() { return has_mpi_launcher() || get_torchrun_process_count() > 1; }

inline void check_not_started_by_torchrun() {
  const int process_count = get_torchrun_process_count();
  if (process_count <= 1 || process_count == get_launcher_task_count().value) return;
  throw_error<Error>(
      "MPI cannot connect the {0} processes that torchrun started (WORLD_SIZE={0}), so they would "
      "train independently; use Cluster.from_process_group() (in C++, Cluster::from_rendezvous), "
      "or "
      "start the job with mpirun",
      process_count);
}

inline int get_local_rank() {
  if (get_torchrun_process_count() > 0) return find_launcher_variable({"LOCAL_RANK"}).value;
  return find_launcher_variable({"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"})
      .value;
}

}  // namespace gradshard::detail
