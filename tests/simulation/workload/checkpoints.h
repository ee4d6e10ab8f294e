#pragma once

#include "tests/simulation/environment/environment.h"
#include "tests/simulation/workload/job_model.h"

namespace gradshard::simulation {

/// Loads each committed checkpoint of the job of `model` into a local cluster. Throws unless all
/// are valid and hold a state that existed, and each acknowledged save or a later one is there.
void verify_checkpoints(Trace& trace, const Scenario& scenario, const JobModel& model,
                        const fs::path& checkpoint_directory);

}  // namespace gradshard::simulation
