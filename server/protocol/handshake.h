#pragma once

#include <array>
#include <string_view>

#include "server/protocol/encoding.h"
#include "server/protocol/reply.h"

// The first message in each direction of a connection to a service. Both are the same in every
// protocol version, so that a client and a shard of different versions can report the mismatch.

namespace gradshard::detail {

inline constexpr std::uint16_t kProtocolVersion = 2;

/// The token follows.
struct HandshakeHeader {
  static constexpr std::array kMagic{'g', 'r', 'a', 'd', 's', 'h', 'a', 'r', 'd', '\0', '\r', '\n'};

  std::array<char, 12> magic = kMagic;
  std::uint16_t version = kProtocolVersion;
  std::uint16_t token_bytes = 0;
};

/// An error message follows, unless the status is `ok`.
struct HandshakeReplyHeader {
  static constexpr std::array kMagic{'g', 'r', 'a', 'd', 's', 'h', 'r', 'd'};

  std::array<char, 8> magic = kMagic;
  Status status = Status::ok;
  std::array<std::uint8_t, 11> reserved = {};
  std::int32_t message_bytes = 0;
  std::array<std::uint8_t, 32> padding = {};
};

Tensor encode_handshake(Context& context, std::string_view token);
Tensor encode_handshake_reply(Context& context, const Reply& reply);

/// The size of the header of a reply on a connection: to its handshake, or to a request.
constexpr std::int64_t get_reply_header_bytes(bool is_handshake) {
  return is_handshake ? sizeof(HandshakeReplyHeader) : sizeof(SessionReplyHeader);
}
/// Throws PeerError if `buffer` is malformed. `get_peer_name` is for that error.
SessionReplyHeader decode_reply_header(const Tensor& buffer, bool is_handshake,
                                       FunctionRef<std::string()> get_peer_name);

}  // namespace gradshard::detail
