#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <span>

#include "worker/client/client.h"
#include "worker/client/skipped_row_reporter.h"

namespace gradshard::detail {

/// A worker's calls that are in flight. They complete in the order in which they were started.
class RequestQueue {
 public:
  /// Gets the gradients of a rejected step, for the next step.
  using RestoreGradients = std::function<void(std::span<const ShardedRows>)>;

  RequestQueue(Node& node, Catalog& catalog, RestoreGradients restore_gradients);

  Client& get_client() const { return *client_; }
  SkippedRowReporter& get_skipped_row_reporter() { return skipped_row_reporter_; }
  /// Completes all calls, for an operation of the client that requires that.
  Client& get_idle_client();

  std::shared_ptr<PendingCall> create_call(Operation operation);
  /// A table's part of a call that has no rows of it.
  ShardedRows make_empty_rows(int table_index);

  void start_call(const std::shared_ptr<PendingCall>& call);
  /// If the node overlaps steps, completes the earlier calls and hands the step that was just
  /// started to the progress thread. Call it outside any StreamScope.
  void overlap_last_step();
  /// The finished steps, and one that the progress thread has. It does not wait.
  std::int64_t report_step_count();
  /// Completes it and all calls before it. Throws its error.
  void finish_call(PendingCall& call);
  void complete_all_calls();

  /// Throws if the cluster has failed, or if a call has failed whose ticket was dropped.
  void throw_unobserved_failure();
  /// Completes all calls, and throws the first error that no call has thrown.
  void finish_all_calls();
  /// Fails the calls that are in flight, logs the errors that no call has thrown, and leaves the
  /// cluster.
  void close(bool is_unwinding);

 private:
  void complete_oldest_call();
  void complete_overlapped_step();
  void restore_gradients(PendingCall& step);

  Node& node_;
  Catalog& catalog_;
  RestoreGradients restore_gradients_;
  std::unique_ptr<Client> client_;
  PooledVector<std::shared_ptr<PendingCall>> calls_;  // Oldest first.
  std::deque<std::shared_ptr<PendingCall>> failed_calls_;
  SkippedRowReporter skipped_row_reporter_;
};

/// Warns about the `error` of an operation that can no longer throw it.
void log_unobserved_failure(const std::exception_ptr& error);

}  // namespace gradshard::detail
