#include "server/protocol/handshake.h"

#include "comm/tcp/tokens.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

static_assert(sizeof(HandshakeHeader) == 16 && sizeof(HandshakeReplyHeader) == 56);

template <class Header>
Tensor encode_with_suffix(Context& context, const Header& header, std::string_view suffix) {
  return encode_bytes(context, std::string(get_bytes(encode_record(context, header))) += suffix);
}

}  // namespace

Tensor encode_handshake(Context& context, std::string_view token) {
  if (token.size() > kMaxTokenBytes)
    throw_error("token must have at most {} bytes, got {}", kMaxTokenBytes, token.size());
  const HandshakeHeader header{.token_bytes = static_cast<std::uint16_t>(token.size())};
  return encode_with_suffix(context, header, token);
}

Tensor encode_handshake_reply(Context& context, const Reply& reply) {
  const HandshakeReplyHeader header{.status = reply.header.status,
                                    .message_bytes = reply.get_encoded_header().payload_bytes};
  return encode_with_suffix(context, header, reply.payload);
}

SessionReplyHeader decode_reply_header(const Tensor& buffer, bool is_handshake,
                                       FunctionRef<std::string()> get_peer_name) {
  SessionReplyHeader header;
  bool has_valid_magic = true;
  if (is_handshake) {
    const HandshakeReplyHeader& handshake = get_records<HandshakeReplyHeader>(buffer).front();
    header.reply = {.status = handshake.status, .payload_bytes = handshake.message_bytes};
    has_valid_magic = handshake.magic == HandshakeReplyHeader::kMagic;
  } else {
    header = get_records<SessionReplyHeader>(buffer).front();
  }
  if (!has_valid_magic || header.reply.payload_bytes < 0)
    throw_error<PeerError>("{} is not a gradshard service: its reply is malformed",
                           get_peer_name());
  return header;
}

}  // namespace gradshard::detail
