#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tests/simulation/workload/scenario.h"

namespace gradshard::simulation {

/// An address in the simulated network.
std::string get_shard_address(int shard_index);

/// Returns the number of steps of each table, as `gradshard status` would. Retries on any failure.
std::vector<std::int64_t> request_table_step_counts();

/// Does what `gradshard serve` does, and returns after SIGTERM, or if a full disk prevents its
/// start.
void run_shard(const Scenario& scenario, int shard_index,
               const std::filesystem::path& data_directory,
               const std::filesystem::path& checkpoint_directory);

}  // namespace gradshard::simulation
