#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "worker/client/client.h"
#include "worker/client/shard_connection.h"

namespace gradshard::detail {

struct ShardRange {
  int first;
  int end;
};

/// Calls the shards independently.
///
/// A transaction is prepared on all shards before it is committed on any, so that neither a
/// rejection nor a crash leaves it partly applied. Nor is it committed while an earlier pull may
/// have to be repeated.
class SessionClient final : public Client {
 public:
  SessionClient(Node& node, Catalog& catalog);

  void send_call(PendingCall& call) override;
  void leave_cluster(bool is_graceful) override;

  int create_table(const TableOptions& options) override;
  void refresh_catalog() override;
  bool skip_repeated_barrier() override;
  std::vector<std::string> run_checkpoint_task(Operation operation, const std::string& description,
                                               std::string payload) override;
  std::string run_directory_operation(const std::string& description, const std::string& request,
                                      CheckpointDirectory& local) override;
  std::int64_t get_max_request_bytes() const override { return max_request_bytes_; }

  // For job_membership.h.

  static constexpr ShardRange kFirstShard{0, 1};
  ShardRange get_all_shards() const { return {0, node_.get_topology().shard_count}; }
  ShardRange get_other_shards() const { return {1, get_all_shards().end}; }
  ShardConnection& get_connection(int shard_index) { return connections_[shard_index]; }
  void limit_request_bytes(std::int64_t bytes);
  void set_repeated_barrier_count(std::int64_t count) { repeated_barrier_count_ = count; }

  /// Sends a request that is neither a pull nor a transaction, while no call is in flight. Returns
  /// each shard's payload, and throws a rejection.
  std::vector<std::string> send_control_request(ShardRange shards, const RequestHeader& header,
                                                const std::string& description,
                                                FunctionRef<std::string(int)> get_payload);
  std::vector<std::string> send_control_request(ShardRange shards, const RequestHeader& header,
                                                const std::string& description,
                                                const std::string& payload = {});
  /// Commits on all shards a transaction that one has applied, and continues after it.
  void resume_after_transaction(std::int64_t transaction_id);

 private:
  void wait_for_replies(PendingCall& call) override;
  /// Runs the protocol until `is_done`. `call` is for the timeout's message.
  void wait_until(const PendingCall& call, FunctionRef<bool()> is_done);
  void poll_connections();
  /// Returns whether it has posted a request.
  bool advance_transaction();
  bool can_dispatch(const PendingCall& call) const;
  bool requires_commit(const PendingCall& call) const;
  void dispatch_call(PendingCall& call);
  void post_to_all_shards(PendingCall& call, bool is_commit = false);

  void send_create_table(ShardRange shards, const TableOptions& options, RequestFlags flags = {});
  bool reject_if_too_large(PendingCall& call) const;
  bool is_collective_transaction(const PendingCall& call) const;
  /// Replaces this worker's rejected part of a collective transaction, which then fails for all.
  void dispatch_abort(const PendingCall& rejected);

  void leave_service();

  std::deque<ShardConnection> connections_;
  std::vector<PendingCall*> queued_calls_;  // Not yet dispatched, oldest first.
  PendingCall* open_transaction_ = nullptr;
  std::optional<PendingCall> abort_;
  bool needs_commit_ = false;
  std::int64_t last_transaction_id_ = 0;
  std::int64_t repeated_barrier_count_ = 0;  // At most this many barriers remain to be repeated.
  std::int64_t max_request_bytes_ = INT64_MAX;
};

}  // namespace gradshard::detail
