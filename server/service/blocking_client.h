#pragma once

#include <memory>
#include <string_view>

#include "comm/tcp/socket.h"
#include "server/protocol/reply.h"
#include "server/protocol/request.h"

namespace gradshard::detail {

/// One connection to a shard, whose calls wait for their replies. Unlike a worker it never retries:
/// a connection that fails, or is silent for `timeout`, is a PeerError.
class BlockingClient {
 public:
  /// Returns once it is connected.
  BlockingClient(const Address& address, const Path& ca_file, Timeout timeout);

  Context& get_context() { return workspace_.context(); }
  const SessionReplyHeader& get_last_reply_header() const { return last_reply_header_; }

  Reply send_handshake(std::string_view token);
  Reply send_request(const Request& request);

  void send_bytes(const Tensor& bytes);
  void receive_bytes(const Tensor& buffer);
  /// Skips wait notices.
  Reply receive_reply(bool is_handshake = false);

 private:
  void wait_until(FunctionRef<bool()> is_done);

  Workspace workspace_{1};
  EventLoop loop_;
  std::unique_ptr<Socket> socket_;
  Timeout timeout_;
  SessionReplyHeader last_reply_header_;
};

}  // namespace gradshard::detail
