#pragma once

#include <exception>
#include <memory>
#include <string>
#include <vector>

#include "server/checkpoint/checkpoint_directory.h"
#include "worker/client/node.h"
#include "worker/client/pending_call.h"

namespace gradshard::detail {

/// A worker's way to the shards. There is one implementation for each ClusterMode, so that the code
/// above need not know the mode.
class Client {
 public:
  static std::unique_ptr<Client> create(Node& node, Catalog& catalog);

  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  virtual ~Client() = default;

  /// Starts `call`, which must live until it is completed, or the client has failed or left.
  virtual void send_call(PendingCall& call) = 0;
  /// Waits for the replies, and throws a rejection. Calls are completed in the order of sending.
  void complete_call(PendingCall& call);
  /// Notifies the shards that this worker will not call again.
  virtual void leave_cluster(bool is_graceful) = 0;

  // These block, and require that no call is in flight.

  /// Returns the index of the table, which may exist already.
  virtual int create_table(const TableOptions& options) = 0;
  /// Adds the tables that other clients have created to the catalog.
  virtual void refresh_catalog() {}
  /// Call it before each barrier. Returns whether that is one that this worker's previous process
  /// had passed, and that the other workers will not repeat.
  virtual bool skip_repeated_barrier() { return false; }
  /// Runs a `save` or `load`, and returns each shard's result.
  virtual std::vector<std::string> run_checkpoint_task(Operation operation,
                                                       const std::string& description,
                                                       std::string payload) = 0;
  /// Runs a request of CheckpointDirectory where the checkpoints are: by default with `local`.
  virtual std::string run_directory_operation(const std::string& /*description*/,
                                              const std::string& request,
                                              CheckpointDirectory& local) {
    return local.execute_request(request);
  }

  /// The only shard, if it is in this process and needs no request. Otherwise null.
  virtual ShardEngine* get_local_engine() { return nullptr; }
  /// How many calls may be in flight when another is sent.
  virtual std::size_t get_max_calls_in_flight() const { return 8; }
  virtual std::int64_t get_max_request_bytes() const { return INT64_MAX; }
  bool is_read_only() const;
  /// Throws for a read-only client. `action` is such as "push".
  void check_can_write(const char* action) const;

  /// The steps that this worker has finished.
  std::int64_t get_step_count() const { return step_count_; }
  /// The same, for the program, which may resume its job from it.
  std::int64_t report_step_count() {
    replaces_failed_worker_ = false;
    return step_count_;
  }
  void set_replaces_failed_worker(bool value) { replaces_failed_worker_ = value; }
  void set_step_count(std::int64_t step_count) { step_count_ = step_count; }

  bool has_failed() const { return failure_ != nullptr; }
  void rethrow_failure() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 protected:
  Client(Node& node, Catalog& catalog) : node_(node), catalog_(catalog) {}

  /// Sends and completes `call`.
  void run_call(PendingCall& call);
  /// Anything that `body` throws is fatal to the cluster, and every later call rethrows it.
  void run_or_abort_cluster(FunctionRef<void()> body);

  Node& node_;
  Catalog& catalog_;
  /// In an unnamed job, until this process resumes that worker's work. If it only looks up rows,
  /// its leave must not end the job, whose steps the restarted worker would then repeat.
  bool replaces_failed_worker_ = false;

 private:
  /// Fills in the call's reply.
  virtual void wait_for_replies(PendingCall& call) = 0;

  std::int64_t step_count_ = 0;
  std::exception_ptr failure_;
};

}  // namespace gradshard::detail
