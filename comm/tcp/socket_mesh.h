#pragma once

#include <gradshard/rendezvous.h>

#include <functional>
#include <vector>

#include "comm/tcp/transport_socket.h"

namespace gradshard::detail {

/// Each channel has its own connection, so that bytes that nobody receives yet delay no other
/// channel, and need no buffer.
constexpr int get_connection_index(int peer, Channel channel) {
  return peer * kChannelCount + static_cast<int>(channel);
}

/// Collective. Returns the connections to all other ranks, by `get_connection_index`; this rank's
/// own have no socket. Each rank listens only until its peers have connected, and closes a
/// connection that does not start with the job's secret. Throws PeerError after `timeout`.
std::vector<TransportSocket> connect_mesh(EventLoop& loop, const Rendezvous& rendezvous,
                                          Timeout timeout,
                                          const std::function<bool()>& is_interrupted);

}  // namespace gradshard::detail
