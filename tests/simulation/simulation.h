#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <ostream>
#include <string>

#include "tests/simulation/environment/trace.h"

namespace gradshard::simulation {

struct SimulationResult {
  std::optional<std::string> failure;
  EventCounts event_counts;
};

/// Runs the scenario and the faults of `seed`. It creates and removes `directory`.
SimulationResult run_simulation(std::uint64_t seed, const std::filesystem::path& directory,
                                std::ostream* trace_output = nullptr);

}  // namespace gradshard::simulation
