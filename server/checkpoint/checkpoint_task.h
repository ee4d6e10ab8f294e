#pragma once

#include <memory>
#include <optional>
#include <string>

#include "comm/messenger.h"
#include "server/checkpoint/checkpoint_request.h"
#include "server/checkpoint/shard_file.h"
#include "server/engine/shard_engine.h"
#include "server/protocol/cluster_topology.h"
#include "server/protocol/operation.h"

namespace gradshard::detail {

/// A shard's part of a save or a load. It works in chunks of a few megabytes, so that its memory
/// and the time between two replies do not depend on the size of the tables.
class CheckpointTask {
 public:
  CheckpointTask() = default;
  CheckpointTask(const CheckpointTask&) = delete;
  CheckpointTask& operator=(const CheckpointTask&) = delete;
  virtual ~CheckpointTask() = default;

  /// Returns whether more chunks remain. Throws FileError, TableCapacityError or InvalidArgument.
  virtual bool process_chunk() = 0;
  /// The payload of the reply, once no chunk remains.
  virtual std::string get_result() const { return {}; }
};

/// The other shards, if all run in lockstep and can therefore exchange messages.
struct ShardPeers {
  /// For the transfers between shards. `call` is such as "step 3".
  [[noreturn]] void throw_timeout_error(std::string_view call) const {
    throw_error<PeerError>("{}: the server on rank {} waited {} s for server {}", call,
                           messenger.get_rank(), get_seconds(timeout),
                           describe_ranks(messenger.get_pending_peers(Channel::between_shards)));
  }

  Messenger& messenger;
  ClusterTopology topology;
  Timeout timeout;
};

std::unique_ptr<CheckpointTask> create_save_task(ShardEngine& engine, Manifest manifest);
/// A save that may run again after a crash, when its checkpoint may be committed at any time. The
/// file gets its name only when it is complete, and a file with that name is never written again.
std::unique_ptr<CheckpointTask> create_idempotent_save_task(ShardEngine& engine, Manifest manifest);
/// A verification leaves its files in `verified_files`, and the verified load takes them from
/// there. So a save that replaces the checkpoint in between does not fail the load.
std::unique_ptr<CheckpointTask> create_load_task(ShardEngine& engine, CheckpointRequest request,
                                                 std::optional<ShardPeers> peers = {},
                                                 OpenFiles* verified_files = nullptr);

// These throw InvalidArgument unless `engine` can run the request of an untrusted client.
void validate_save_request(ShardEngine& engine, const CheckpointRequest& request);
void validate_load_request(ShardEngine& engine, const CheckpointRequest& request);

}  // namespace gradshard::detail
