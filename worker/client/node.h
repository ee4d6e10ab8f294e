#pragma once

#include <gradshard/cluster.h>

#include <exception>
#include <memory>
#include <optional>

#include "comm/messenger.h"
#include "comm/tcp/tokens.h"
#include "server/lockstep/lockstep_server.h"
#include "server/protocol/shard_state.h"
#include "worker/client/progress_thread.h"

namespace gradshard::detail {

class TcpTransport;

/// Throws InvalidArgument unless `options` are valid for a cluster of `rank_count`.
void validate_cluster_options(const ClusterOptions& options, int rank_count);
/// Likewise.
ClusterTopology get_topology(const ClusterOptions& options, int rank_count);

/// How workers call the shards.
enum class ClusterMode : std::uint8_t {
  local,     ///< The only worker has the only shard, and calls it directly.
  lockstep,  ///< In rounds, all workers collectively.
  session    ///< Each worker independently: in a service, or with consistency other than `sync`.
};

/// What every rank has, whatever its role: a context, a messenger, and in lockstep its server.
class Node {
 public:
  /// How a client reaches its service.
  struct ServiceAccess {
    TcpTransport& transport;
    std::string token;
    Access access;
  };

  Node(std::unique_ptr<Transport> transport, const ClusterOptions& options,
       std::optional<ServiceAccess> service = {}, std::string job_name = {});
  /// It has not connected yet.
  static std::shared_ptr<Node> create_service_client(const std::vector<std::string>& addresses,
                                                     const ConnectOptions& options);

  // The progress thread owns the context and the messenger during its task, so these two wait for
  // it.
  Context& get_context() {
    if (progress_thread_) progress_thread_->wait_for_task();
    return workspace_.context();
  }
  /// Throws once the node is closed.
  Messenger& get_messenger();

  const ClusterTopology& get_topology() const { return topology_; }
  int get_rank() const { return rank_; }
  const JobOptions& get_job() const { return job_; }
  ClusterMode get_mode() const;
  Timeout get_timeout() const { return timeout_; }
  void limit_timeout(Timeout max_timeout) { timeout_ = std::min(timeout_, max_timeout); }
  /// Null unless it is a client of a service.
  const ServiceAccess* get_service() const { return service_ ? &*service_ : nullptr; }
  /// Null unless it has a shard in lockstep.
  LockstepServer* get_server() { return server_ ? &*server_ : nullptr; }

  /// Null unless it is a worker in lockstep with `overlap_steps`.
  ProgressThread* get_progress_thread() const { return progress_thread_.get(); }
  /// A GPU's work overlaps by streams instead. Only the caller's thread may launch NCCL groups, or
  /// their order against the program's own would differ between ranks.
  bool overlaps_steps() const {
    return progress_thread_ && messenger_->get_gpu_transport() == GpuTransport::automatic;
  }
  bool has_overlapped_step() const { return progress_thread_ && progress_thread_->has_task(); }
  /// Stops a step on the progress thread without waiting for peers, which fails the cluster.
  void cancel_overlapped_step() {
    if (progress_thread_) progress_thread_->cancel_task();
  }

  bool is_open() const { return messenger_.has_value(); }
  /// Whether an exception is propagating that was thrown after the node was created.
  bool is_unwinding() const { return std::uncaught_exceptions() > initial_exception_count_; }
  /// Serves its shard until all workers have left, or none has called for `idle_timeout`.
  void serve_shard(Timeout idle_timeout);
  /// Frees the shard and the transport. Handles to the node remain valid.
  void close();

 private:
  Workspace workspace_;
  ClusterTopology topology_;
  int rank_;
  Timeout timeout_;
  JobOptions job_;
  std::optional<ServiceAccess> service_;
  std::optional<Messenger> messenger_;
  std::optional<LockstepServer> server_;
  std::unique_ptr<ProgressThread> progress_thread_;  // After what its task uses.
  int initial_exception_count_ = std::uncaught_exceptions();
};

}  // namespace gradshard::detail
