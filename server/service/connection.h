#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/tcp/socket.h"
#include "server/sessions/dispatcher.h"

namespace gradshard::detail {

struct ConnectionLimits {
  /// Of each kind: with the token, with the read-only token, and not yet authenticated.
  int max_count = 1024;
  /// For each MiB of a request or a reply. Between requests, a client may be idle indefinitely.
  Timeout stall_timeout = std::chrono::minutes(1);
};

class Connection;

/// What a service's connections share.
struct ServiceContext {
  DurableShard& shard;
  Dispatcher& dispatcher;
  const Tokens& tokens;
  ConnectionLimits limits;
  bool requires_tls;
  /// All that are not suspended. Only these need to be polled.
  std::vector<Connection*> active_connections = {};
};

/// One peer of a service. Its first bytes lead to a session, or to one HTTP response.
class Connection {
 public:
  Connection(ServiceContext& service, std::unique_ptr<Socket> socket);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  /// Processes what has arrived before the session. Returns whether it made progress.
  bool process_handshake();
  void flush_output() { socket_->flush(); }
  /// If it returns true, remove it from `active_connections`. Its next event adds it again.
  bool suspend_if_idle();

  bool is_unauthenticated() const { return !session_; }
  bool is_transferring() const {
    return session_ ? session_->is_waiting_for_client() : socket_->is_sending();
  }
  /// Whether it has failed, finished or stalled.
  bool should_close(Clock::time_point now) const;

 private:
  enum class State : std::uint8_t { header, token, http, session, closing };

  bool lacks_tls() const { return service_.requires_tls && !socket_->is_encrypted(); }
  void resume_polling();
  void receive_bytes(State state, std::int64_t byte_count);
  void handle_header();
  void handle_token();
  void handle_http_bytes();
  void reject_handshake(const std::string& reason);

  Context& context_;
  ServiceContext& service_;
  std::unique_ptr<Socket> socket_;
  State state_ = State::header;
  bool is_suspended_ = false;
  Tensor buffer_;
  std::string http_header_;
  Clock::time_point accept_time_ = Clock::now();
  std::optional<Session> session_;
};

}  // namespace gradshard::detail
