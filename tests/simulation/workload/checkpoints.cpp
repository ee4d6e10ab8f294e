#include "tests/simulation/workload/checkpoints.h"

#include "tests/simulation/environment/failure.h"

namespace gradshard::simulation {
namespace {

/// `path` is a single checkpoint or a series, and need not exist.
std::set<fs::path> find_committed_checkpoints(const fs::path& path) {
  std::set<fs::path> checkpoints;
  std::error_code ignored;
  for (const fs::path& entry : fs::recursive_directory_iterator(path, ignored)) {
    if (entry.filename() == "gradshard.json" && entry.parent_path().extension() != ".partial")
      checkpoints.insert(entry.parent_path());
  }
  return checkpoints;
}

/// Returns the index of the operation that saved it.
int verify_checkpoint(const Scenario& scenario, const JobModel& model, const fs::path& checkpoint) {
  Cluster cluster = Cluster::local({.threads = 1});
  // One shard holds the keys of all, which still fit kHashedMemoryLimit.
  const Tables tables(cluster, scenario);
  const int save_index = std::stoi(cluster.load(checkpoint).blobs.at(0));
  model.check_saved_weights(save_index, tables.read_weights());
  return save_index;
}

}  // namespace

void verify_checkpoints(Trace& trace, const Scenario& scenario, const JobModel& model,
                        const fs::path& checkpoint_directory) {
  std::map<std::string, int> newest_save_indices;  // By name.
  for (const Operation& operation : model.get_job().operations) {
    if (operation.type == OperationType::save) newest_save_indices[operation.checkpoint_name] = -1;
  }
  for (auto& [name, newest_save_index] : newest_save_indices) {
    for (const fs::path& checkpoint : find_committed_checkpoints(checkpoint_directory / name)) {
      trace.record(Event::checkpoint_verification, "{}", checkpoint.filename().string());
      newest_save_index = verify_checkpoint(scenario, model, checkpoint);
    }
  }
  for (const auto& [name, save_index] : model.get_acknowledged_saves()) {
    if (newest_save_indices.at(name) >= save_index) continue;
    throw_violation("checkpoint '{}': the save of operation {} was acknowledged, but is lost", name,
                    save_index);
  }
}

}  // namespace gradshard::simulation
