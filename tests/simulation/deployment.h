#pragma once

#include <deque>

#include "tests/simulation/environment/environment.h"
#include "tests/simulation/supervisor.h"
#include "tests/simulation/workload/job_model.h"

namespace gradshard::simulation {

/// The workers of one job, and their model.
struct RunningJob {
  JobModel model;
  std::deque<Supervisor> workers = {};
};

/// The processes and volumes of a scenario. Each shard has a host with a volume for `--data`, and
/// all share one for `--checkpoints`. Workers run on other hosts.
class Deployment {
 public:
  /// Starts the shards. `directory` must be empty.
  Deployment(Environment& environment, const Scenario& scenario, fs::path directory);
  Deployment(const Deployment&) = delete;
  Deployment& operator=(const Deployment&) = delete;
  ~Deployment() { environment_.scheduler.kill_all_processes(); }

  RunningJob& start_job(const Job& job);
  RunningJob& get_current_job() { return jobs_.back(); }
  void verify_all_checkpoints();

  // Faults. Each process restarts after a random downtime.

  void kill_worker(int worker_index);
  void kill_all_workers();
  void kill_shard(int shard_index);
  void terminate_shard(int shard_index);
  void fail_host_power(int shard_index);
  /// For a short time. A worker that gets a FileError fails, and is restarted.
  void fill_disk(int shard_index);
  /// Of all shards' hosts and the checkpoint volume.
  void fail_site_power();

  /// The index of the worker or shard that runs in `process`.
  std::optional<int> find_worker(const Process& process) const;
  std::optional<int> find_shard(const Process& process) const;

 private:
  fs::path get_shard_volume(int shard_index) const;
  fs::path get_checkpoint_volume() const { return directory_ / "shared"; }
  fs::path get_checkpoint_directory() const { return get_checkpoint_volume() / "checkpoints"; }
  Duration draw_downtime();
  void run_shard_forever(int shard_index);
  void run_worker(JobModel& model, int worker_index);
  void crash_process(Supervisor& supervisor);

  Environment& environment_;
  const Scenario& scenario_;
  fs::path directory_;
  std::deque<Supervisor> shards_;
  std::deque<RunningJob> jobs_;
  bool has_had_long_outage_ = false;
};

}  // namespace gradshard::simulation
