#pragma once

#include <gradshard/checkpoint.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "server/checkpoint/checkpoint_request.h"
#include "worker/checkpoint/collective.h"
#include "worker/client/round_client.h"
#include "worker/training/step_buffer.h"
#include "worker/training/training_context.h"

namespace gradshard::detail {

/// Saves and loads. The shards write and read their files. The call's first worker has the
/// directory and the manifest managed, and shares each outcome with the other workers.
class Checkpointer : private TrainingContext {
 public:
  Checkpointer(const TrainingContext& worker, const Node& node, Collective& collective,
               const StepBuffer& step_buffer)
      : TrainingContext(worker), node_(node), collective_(collective), step_buffer_(step_buffer) {}

  /// With `keep_count`, `directory` is a series. Returns the checkpoint's directory.
  Path save_checkpoint(const Path& directory, const SaveOptions& options,
                       std::optional<int> keep_count);
  Loaded load_checkpoint(const Path& directory, const LoadOptions& options);
  std::optional<Loaded> load_newest_checkpoint(const Path& series, const LoadOptions& options);

 private:
  /// Runs a request of CheckpointDirectory for this worker alone.
  std::string send_directory_request(const std::string& call_name, DirectoryOperation operation,
                                     const Path& directory,
                                     std::vector<std::string> arguments = {});
  /// Runs it on the first worker, and returns its results on all workers.
  std::vector<std::string> run_directory_operation(const std::string& call_name,
                                                   DirectoryOperation operation,
                                                   const Path& directory,
                                                   const std::vector<std::string>& arguments = {});

  /// This worker's blob and learning rates.
  std::string encode_worker_state(const SaveOptions& options) const;
  /// Returns nothing if a service has dropped the save, with the first worker's connection.
  std::optional<Path> try_save(const std::string& call_name, const Path& directory,
                               const std::vector<std::string>& retention,
                               const SaveOptions& options);
  std::optional<Path> write_and_commit(const std::string& call_name, Manifest manifest,
                                       const SaveOptions& options);
  /// For the call's first worker. Returns the manifest's `dense_state`.
  SavedFile write_dense_state(const std::string& call_name, const Path& directory,
                              const std::string& dense_state);

  std::string read_dense_state(const std::string& call_name, const Manifest& manifest);
  Manifest open_for_load(const std::string& call_name, const Path& directory);
  // These replace each `kNewTable` in `request` by the index of a new table on `device`.
  void load_in_rounds(RoundClient& client, const std::string& call_name, CheckpointRequest& request,
                      Device device);
  void load_in_session(const std::string& call_name, CheckpointRequest& request, Device device);
  void create_new_tables(CheckpointRequest& request, Device device);
  void run_load_task(const std::string& call_name, const CheckpointRequest& request);
  /// Sets the learning rates and the step count, and logs the settings that a load does not
  /// restore.
  void restore_worker_state(const CheckpointRequest& request);

  const Node& node_;
  Collective& collective_;
  const StepBuffer& step_buffer_;
  CheckpointDirectory local_directory_;             // Unused in a service.
  std::set<std::string> corrupt_data_directories_;  // See RetentionPolicy.
};

}  // namespace gradshard::detail
