#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

// This file, scenarios.cpp and inputs.h use only the public API, so they also compile against the
// release that computed tests/fixtures/weight-digests.txt.

namespace gradshard::compatibility {

enum class ClusterKind : unsigned char { local, colocated, dedicated, service };

struct Topology {
  ClusterKind kind;
  int worker_count;
  int shard_count;
};

/// Trains on one topology and saves, then loads on another and continues training.
struct Scenario {
  std::string name;
  Topology saving_topology;
  Topology loading_topology;
};

/// Starts an empty service, and returns its addresses. All must share one `--checkpoints`
/// directory.
using ServiceStarter = std::function<std::vector<std::string>(int shard_count)>;

std::vector<Scenario> get_scenarios();

/// Returns one line for each table: the scenario's name, the table's name, and for each topology a
/// digest of everything that the workers read from the table.
std::vector<std::string> run_scenario(const Scenario& scenario,
                                      const std::filesystem::path& checkpoint_directory,
                                      const ServiceStarter& start_service);

}  // namespace gradshard::compatibility
