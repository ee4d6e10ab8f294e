#pragma once

#include <vector>

#include "tests/simulation/deployment.h"

namespace gradshard::simulation {

/// Each send and file operation may trigger a fault. Faults are therefore most
/// frequent where the state changes, however little time that takes.
class FaultInjector {
 public:
  FaultInjector(Environment& environment, const Scenario& scenario, Deployment& deployment);
  FaultInjector(const FaultInjector&) = delete;
  FaultInjector& operator=(const FaultInjector&) = delete;
  ~FaultInjector() { stop_injecting(); }

  /// Faults that have been triggered still happen.
  void stop_injecting() { environment_.trace.set_listener({}); }

 private:
  enum class Fault : std::uint8_t {
    connection_reset,
    worker_kill,
    job_kill,
    full_disk,
    shard_kill,
    shard_termination,
    host_power_failure,
    site_power_failure
  };

  void handle_event(Event event);
  /// Prefers `process`, whose event was the trigger, as the target.
  void inject_fault(Fault fault, const Process& process);

  Environment& environment_;
  const Scenario& scenario_;
  Deployment& deployment_;
  /// A random subset, because frequent faults of one type can hide the effects of another.
  std::vector<Fault> enabled_faults_;
  double fault_probability_;
  int remaining_fault_count_;
};

}  // namespace gradshard::simulation
