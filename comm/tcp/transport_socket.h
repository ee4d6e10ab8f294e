#pragma once

#include <array>
#include <memory>
#include <span>
#include <vector>

#include "comm/tcp/socket.h"
#include "comm/transport.h"

namespace gradshard::detail {

/// How long a transport's `wait_for_event` blocks. Its caller must handle timeouts and retries.
inline constexpr Timeout kEventTimeout{10};

/// A socket, and the transfers on it that its transport has not reported as done.
class TransportSocket {
 public:
  void start_transfer(Transfer transfer);
  bool has_completed_transfer() const;
  /// Without a socket, all transfers count as completed.
  void report_completed_transfers(FunctionRef<void(const Transfer&)> on_done);
  /// Reports all sends, completed or not. The socket must have failed.
  void discard_sends(FunctionRef<void(const Transfer&)> on_done);

  std::unique_ptr<Socket> socket;

 private:
  std::ptrdiff_t get_completed_count(Direction direction) const;

  std::array<std::vector<Transfer>, 2> unreported_transfers_;  // By direction.
};

/// Flushes `connections`. Unless one has a completed transfer, it then processes the events of
/// `loop`, waiting up to `timeout` for the first. Returns whether there was a transfer or an event.
bool advance_connections(EventLoop& loop, std::span<const TransportSocket> connections,
                         Timeout timeout);

}  // namespace gradshard::detail
