#include "tests/simulation/deployment.h"

#include <gradshard/error.h>

#include <algorithm>

#include "tests/simulation/workload/checkpoints.h"
#include "tests/simulation/workload/clients.h"
#include "tests/simulation/workload/shard.h"

namespace gradshard::simulation {
namespace {

std::optional<int> find_supervisor(const std::deque<Supervisor>& supervisors,
                                   const Process& process) {
  for (int i = 0; i < std::ssize(supervisors); ++i) {
    if (&supervisors[i].get_process() == &process) return i;
  }
  return std::nullopt;
}

/// Without `sync`, two restarted workers can be at different barriers. The shards cannot tell that
/// from a barrier that all workers call when they start.
bool can_restart_workers_together(const Job& job) {
  return job.is_sync() ||
         !std::ranges::contains(job.operations, OperationType::barrier, &Operation::type);
}

Event get_job_event(const Job& job) {
  if (job.is_sync()) return Event::sync_job;
  return job.consistency == Consistency::bounded ? Event::bounded_job : Event::async_job;
}

}  // namespace

Deployment::Deployment(Environment& environment, const Scenario& scenario, fs::path directory)
    : environment_(environment), scenario_(scenario), directory_(std::move(directory)) {
  environment.disk.create_volume(get_checkpoint_volume());
  for (int shard = 0; shard < scenario.shard_count; ++shard) {
    environment.disk.create_volume(get_shard_volume(shard));
    shards_.emplace_back(environment.scheduler, fmt::format("shard {}", shard),
                         [this, shard] { run_shard_forever(shard); });
  }
}

fs::path Deployment::get_shard_volume(int shard_index) const {
  return directory_ / fmt::format("host-{}", shard_index);
}

Duration Deployment::draw_downtime() {
  if (has_had_long_outage_ || !environment_.random.draw_bool(0.1))
    return environment_.random.draw_duration(std::chrono::milliseconds(100));
  has_had_long_outage_ = true;
  environment_.trace.record(Event::long_outage);
  return std::chrono::seconds(3);
}

void Deployment::run_shard_forever(int shard_index) {
  Process& process = *Environment::get_current_process();
  for (;;) {
    run_shard(scenario_, shard_index, get_shard_volume(shard_index) / "data",
              get_checkpoint_directory());
    process.sleep(draw_downtime());
    process.throw_if_killed();
  }
}

void Deployment::run_worker(JobModel& model, int worker_index) {
  Process& process = *Environment::get_current_process();
  for (;;) {
    try {
      return run_trainer(environment_, scenario_, model, worker_index);
    } catch (const FileError& error) {
      if (!std::string_view(error.what()).contains("No space left on device")) throw;
      environment_.trace.record(Event::file_error, "{}", error.what());
    }
    model.record_restart(worker_index);
    process.sleep(draw_downtime());
    process.throw_if_killed();
  }
}

RunningJob& Deployment::start_job(const Job& job) {
  environment_.trace.record(get_job_event(job), "'{}': {} workers, {} shards, {} operations",
                            job.name, job.worker_count, scenario_.shard_count,
                            job.operations.size());
  const JobModel* previous_model = jobs_.empty() ? nullptr : &jobs_.back().model;
  if (previous_model != nullptr) environment_.trace.record(Event::job_replacement);
  RunningJob& running_job = jobs_.emplace_back(JobModel(scenario_, job, previous_model));
  for (int worker = 0; worker < job.worker_count; ++worker) {
    running_job.workers.emplace_back(
        environment_.scheduler, fmt::format("worker {}", worker),
        [this, &model = running_job.model, worker] { run_worker(model, worker); });
  }
  return running_job;
}

void Deployment::verify_all_checkpoints() {
  for (const RunningJob& job : jobs_)
    verify_checkpoints(environment_.trace, scenario_, job.model, get_checkpoint_directory());
}

void Deployment::crash_process(Supervisor& supervisor) {
  const JobModel& model = get_current_job().model;
  if (model.is_in_operation(0, OperationType::save))
    environment_.trace.record(Event::crash_in_save);
  if (model.is_in_operation(0, OperationType::load))
    environment_.trace.record(Event::crash_in_load);
  supervisor.kill_and_restart(draw_downtime());
}

void Deployment::kill_worker(int worker_index) {
  auto& [model, workers] = get_current_job();
  const Job& job = model.get_job();
  if (job.name.empty() || !workers[worker_index].get_process().is_running()) return;
  if (!can_restart_workers_together(job) && model.is_other_worker_recovering(worker_index)) return;
  environment_.trace.record(Event::worker_kill, "{}", worker_index);
  model.record_restart(worker_index);
  crash_process(workers[worker_index]);
}

void Deployment::kill_all_workers() {
  environment_.trace.record(Event::job_kill);
  for (int i = 0; i < std::ssize(get_current_job().workers); ++i) kill_worker(i);
}

void Deployment::kill_shard(int shard_index) {
  environment_.trace.record(Event::shard_kill, "{}", shard_index);
  crash_process(shards_[shard_index]);
}

void Deployment::terminate_shard(int shard_index) {
  environment_.trace.record(Event::shard_termination, "{}", shard_index);
  shards_[shard_index].get_process().send_termination_signal();
}

void Deployment::fail_host_power(int shard_index) {
  if (!scenario_.syncs_log) return kill_shard(shard_index);
  environment_.trace.record(Event::host_power_failure, "{}", shard_index);
  environment_.network.reset_all_connections(shards_[shard_index].get_process());
  crash_process(shards_[shard_index]);
  environment_.disk.fail_power(get_shard_volume(shard_index));
}

void Deployment::fill_disk(int shard_index) {
  const auto can_restart = [](const Job& job) {
    return !job.name.empty() && can_restart_workers_together(job);
  };
  if (!std::ranges::all_of(scenario_.jobs, can_restart)) return;
  environment_.trace.record(Event::full_disk, "{}", shard_index);
  environment_.process_with_full_disk = &shards_[shard_index].get_process();
  environment_.scheduler.schedule(environment_.random.draw_duration(std::chrono::milliseconds(300)),
                                  [this] { environment_.process_with_full_disk = nullptr; });
}

void Deployment::fail_site_power() {
  for (int shard = 0; shard < scenario_.shard_count; ++shard) fail_host_power(shard);
  if (scenario_.syncs_log) {
    environment_.trace.record(Event::site_power_failure);
    environment_.disk.fail_power(get_checkpoint_volume());
  }
}

std::optional<int> Deployment::find_worker(const Process& process) const {
  return find_supervisor(jobs_.back().workers, process);
}

std::optional<int> Deployment::find_shard(const Process& process) const {
  return find_supervisor(shards_, process);
}

}  // namespace gradshard::simulation
