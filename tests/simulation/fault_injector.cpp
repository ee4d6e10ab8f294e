#include "tests/simulation/fault_injector.h"

namespace gradshard::simulation {
namespace {

/// The relative probability that `event` triggers a fault.
double get_trigger_weight(Event event) {
  switch (event) {
    case Event::file_write:
      return 0.2;
    case Event::send:
    case Event::file_sync:
    case Event::directory_change:
      return 1;
    case Event::log_rotation:
      return 4;
    default:
      return 0;
  }
}

}  // namespace

FaultInjector::FaultInjector(Environment& environment, const Scenario& scenario,
                             Deployment& deployment)
    : environment_(environment),
      scenario_(scenario),
      deployment_(deployment),
      fault_probability_(environment.random.draw_from({0.004, 0.01, 0.025})),
      remaining_fault_count_(environment.random.draw_from({2, 4, 12})) {
  for (const Fault fault : {Fault::connection_reset, Fault::worker_kill, Fault::worker_kill,
                            Fault::job_kill, Fault::shard_kill, Fault::shard_termination,
                            Fault::host_power_failure, Fault::site_power_failure}) {
    if (environment.random.draw_bool(0.6)) enabled_faults_.push_back(fault);
  }
  if (scenario.has_full_disks) enabled_faults_.insert(enabled_faults_.end(), 3, Fault::full_disk);
  if (!enabled_faults_.empty())
    environment.trace.set_listener([this](Event event) { handle_event(event); });
}

void FaultInjector::handle_event(Event event) {
  Random& random = environment_.random;
  const double probability = fault_probability_ * get_trigger_weight(event);
  if (remaining_fault_count_ == 0 || !random.draw_bool(probability)) return;
  --remaining_fault_count_;
  const Fault fault = enabled_faults_[random.draw_index(enabled_faults_.size())];
  // Without a delay, the fault comes just before the file operation or just after the send.
  const Duration delay = random.draw_bool(0.7) ? Duration(0) : random.draw_duration(Duration(2000));
  environment_.scheduler.schedule(delay,
                                  [this, fault, process = Environment::get_current_process()] {
                                    inject_fault(fault, *process);
                                  });
}

void FaultInjector::inject_fault(Fault fault, const Process& process) {
  Random& random = environment_.random;
  const int shard =
      deployment_.find_shard(process).value_or(random.draw_index(scenario_.shard_count));
  const int worker = deployment_.find_worker(process).value_or(
      random.draw_index(deployment_.get_current_job().workers.size()));
  switch (fault) {
    case Fault::connection_reset:
      return environment_.network.reset_random_connection(process);
    case Fault::worker_kill:
      return deployment_.kill_worker(worker);
    case Fault::job_kill:
      return deployment_.kill_all_workers();
    case Fault::full_disk:
      return deployment_.fill_disk(shard);
    case Fault::shard_kill:
      return deployment_.kill_shard(shard);
    case Fault::shard_termination:
      return deployment_.terminate_shard(shard);
    case Fault::host_power_failure:
      return deployment_.fail_host_power(shard);
    case Fault::site_power_failure:
      deployment_.fail_site_power();
      return deployment_.verify_all_checkpoints();  // Before a repeated save replaces them.
  }
}

}  // namespace gradshard::simulation
