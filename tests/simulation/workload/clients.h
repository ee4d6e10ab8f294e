#pragma once

#include "tests/simulation/environment/environment.h"
#include "tests/simulation/workload/job_model.h"

// The programs of the client processes. They use only the public API.

namespace gradshard::simulation {

/// Joins the job of `model`, and runs its operations from where this worker's last process ended.
void run_trainer(Environment& environment, const Scenario& scenario, JobModel& model, int worker);

/// Checks `lookup_count` lookups of a read-only client against `model`.
void run_reader(Environment& environment, const Scenario& scenario, const JobModel& model,
                int lookup_count);

}  // namespace gradshard::simulation
