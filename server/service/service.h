#pragma once

#include <atomic>
#include <list>
#include <optional>

#include "comm/tcp/socket.h"
#include "server/service/connection.h"

namespace gradshard::detail {

struct ServiceOptions {
  Address listen_address = {"127.0.0.1", 7070};
  TlsFiles tls = {};
  /// The service sets its budget, from `table_memory`.
  DurableShardOptions shard = {};
  // By default these two divide the process's memory budget.
  std::optional<std::int64_t> table_memory = {};
  std::optional<std::int64_t> request_memory = {};
  /// A checkpoint to serve read-only.
  std::optional<Path> checkpoint = {};
  int thread_count = 0;
  SessionLimits limits = {.max_request_bytes = 1 << 30, .job_timeout = std::chrono::seconds(30)};
  ConnectionLimits connections = {};

  std::int64_t get_table_memory() const;
  std::int64_t get_request_memory() const;
};

/// One shard, served over TCP.
class Service {
 public:
  /// Listens and recovers. Clients that connect meanwhile are served by `serve_until_stopped`.
  explicit Service(const ServiceOptions& options);

  Address get_address() const { return address_; }
  void stop_on_termination_signal();

  /// After `request_stop`, it finishes the requests that it has. It throws if the log cannot be
  /// synced, having acknowledged nothing that is not durable.
  void serve_until_stopped();
  /// Any thread may call it.
  void request_stop();

 private:
  void accept_connection(std::unique_ptr<Socket> socket);
  /// Returns whether it made progress.
  bool process_events(Timeout timeout);
  void drain_connections();

  Tokens tokens_;  // Created before listening, as a client reads its token once it has connected.
  EventLoop loop_;
  std::optional<Listener> listener_;
  Address address_;
  Workspace workspace_;
  DurableShard shard_;
  Dispatcher dispatcher_;
  ServiceContext service_context_;
  std::list<Connection> connections_;
  std::atomic<bool> is_stopping_ = false;
};

}  // namespace gradshard::detail
