#include "tests/simulation/simulation.h"

#include <algorithm>

#include "tests/simulation/fault_injector.h"
#include "tests/simulation/workload/clients.h"

namespace gradshard::simulation {
namespace {

class Simulation {
 public:
  Simulation(Environment& environment, const fs::path& directory)
      : environment_(environment),
        scheduler_(environment.scheduler),
        scenario_(generate_scenario(environment.random)),
        deployment_(environment, scenario_, directory),
        fault_injector_(environment, scenario_, deployment_) {}

  void run_scenario() {
    for (const Job& job : scenario_.jobs) run_job(job);

    fault_injector_.stop_injecting();
    if (environment_.random.draw_bool(0.5)) deployment_.fail_site_power();
    deployment_.verify_all_checkpoints();
    const Process& reader = start_reader(1);
    scheduler_.run_until([&] { return !reader.is_running(); });
  }

 private:
  void run_job(const Job& job) {
    auto& [model, workers] = deployment_.start_job(job);
    const auto run_until_started = [&](int operation_index) {
      scheduler_.run_until(
          [&] { return std::ranges::max(model.get_bounds().max) > operation_index; });
    };
    run_until_started(0);  // The tables exist from then on.
    Process* reader = job.has_reader ? &start_reader(8) : nullptr;
    if (job.abandonment_index) {
      run_until_started(*job.abandonment_index);
      scheduler_.run_for(environment_.random.draw_duration(std::chrono::milliseconds(10)));
      environment_.trace.record(Event::job_abandonment);
      std::ranges::for_each(workers, &Supervisor::stop);
    } else {
      scheduler_.run_until([&] { return std::ranges::all_of(workers, &Supervisor::has_finished); });
    }
    if (reader != nullptr) reader->kill();
  }

  Process& start_reader(int lookup_count) {
    const JobModel& model = deployment_.get_current_job().model;
    return scheduler_.start_process("reader", [this, &model, lookup_count] {
      run_reader(environment_, scenario_, model, lookup_count);
    });
  }

  Environment& environment_;
  Scheduler& scheduler_;
  Scenario scenario_;
  Deployment deployment_;
  FaultInjector fault_injector_;
};

}  // namespace

SimulationResult run_simulation(std::uint64_t seed, const fs::path& directory,
                                std::ostream* trace_output) {
  fs::create_directory(directory);
  Environment environment(seed, trace_output);
  SimulationResult result;
  try {
    Simulation(environment, directory).run_scenario();
  } catch (const std::exception& error) {
    result.failure = error.what();
  }
  result.event_counts = environment.trace.get_event_counts();
  fs::remove_all(directory);
  return result;
}

}  // namespace gradshard::simulation
