#pragma once

#include <functional>
#include <memory>
#include <string>

#include "comm/byte_stream.h"
#include "comm/polling.h"
#include "comm/tcp/address.h"
#include "core/io/file.h"

// TCP and TLS on Boost.Asio, which only socket.cpp includes. All handlers run within
// `EventLoop::process_events`, on the caller's thread.

namespace gradshard::detail {

/// Must outlive its sockets and listeners.
class EventLoop {
 public:
  EventLoop();
  ~EventLoop();

  /// Waits up to `timeout` for an event, and runs all ready handlers. Returns whether any ran.
  bool process_events(Timeout timeout);
  /// Interrupts the wait in `process_events`. Thread-safe.
  void wake();
  /// `handler` runs on the first SIGTERM or SIGINT.
  void set_termination_handler(std::function<void()> handler);

  struct State;
  State& get_state() { return *state_; }

 private:
  std::unique_ptr<State> state_;
};

class Socket final : public ByteStream {
 public:
  /// Uses TLS unless the address is on loopback and there is no `ca_file`. The certificate must be
  /// for the address's host, and be signed by a CA in `ca_file`, or else in the system's trust
  /// store.
  static std::unique_ptr<Socket> connect(EventLoop& loop, const Address& address,
                                         const Path& ca_file);
  /// For the ranks of a job, which trust their network as MPI's and NCCL's do.
  static std::unique_ptr<Socket> connect_without_tls(EventLoop& loop, const Address& address);

  struct State;
  explicit Socket(std::shared_ptr<State> state) : state_(std::move(state)) {}
  ~Socket() override;

  /// Queues `data` until `flush`, so that the parts of a message are written together.
  void send(const Tensor& data) override;
  void flush();
  void receive(const Tensor& buffer) override;
  bool is_sending() const override { return get_pending_send_count() > 0; }
  bool is_receiving() const override { return get_pending_receive_count() > 0; }
  /// The number of pending tensors. They complete in order.
  std::size_t get_pending_send_count() const;
  std::size_t get_pending_receive_count() const;

  /// `handler` runs in `process_events` after each transfer, and when the connection opens or
  /// fails.
  void set_event_handler(std::function<void()> handler);

  /// Whether the connection was established. It may have failed since.
  bool is_open() const;
  bool is_encrypted() const;
  /// The error that ended the connection; empty while bytes can still arrive.
  const std::string& get_error_message() const;
  /// Whether the TLS handshake rejected the peer, so that a retry would fail too.
  bool has_tls_verification_failed() const;
  /// When the last full MiB was transferred, or the current wait for bytes began.
  Clock::time_point get_last_progress_time() const;
  const std::string& get_peer_address() const;

 private:
  std::shared_ptr<State> state_;
};

/// PEM files. Both are empty for plain TCP.
struct TlsFiles {
  Path certificate;
  Path key;
};

class Listener {
 public:
  using OnAccept = std::function<void(std::unique_ptr<Socket>)>;

  /// Throws for a non-loopback `address` without TLS. With TLS, a peer that starts no handshake is
  /// still accepted, so that it can be sent an error message.
  Listener(EventLoop& loop, const Address& address, const TlsFiles& tls, OnAccept on_accept);
  /// For `Socket::connect_without_tls`. It accepts any `address`.
  Listener(EventLoop& loop, const Address& address, OnAccept on_accept);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
  ~Listener();

  /// Includes the assigned port, if port 0 was requested.
  Address get_address() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace gradshard::detail
