#include "server/service/blocking_client.h"

#include "server/protocol/handshake.h"

namespace gradshard::detail {

BlockingClient::BlockingClient(const Address& address, const Path& ca_file, Timeout timeout)
    : socket_(Socket::connect(loop_, address, ca_file)), timeout_(timeout) {
  wait_until([&] { return socket_->is_open(); });
}

Reply BlockingClient::send_handshake(std::string_view token) {
  send_bytes(encode_handshake(get_context(), token));
  return receive_reply(true);
}

Reply BlockingClient::send_request(const Request& request) {
  for (const Tensor& part : encode_request(get_context(), request)) send_bytes(part);
  return receive_reply();
}

void BlockingClient::send_bytes(const Tensor& bytes) {
  socket_->send(bytes);
  socket_->flush();
  loop_.process_events(Timeout::zero());
}

void BlockingClient::receive_bytes(const Tensor& buffer) {
  socket_->receive(buffer);
  wait_until([&] { return !socket_->is_receiving(); });
}

Reply BlockingClient::receive_reply(bool is_handshake) {
  const Tensor buffer = allocate_records<char>(get_context(), get_reply_header_bytes(is_handshake));
  receive_bytes(buffer);
  last_reply_header_ =
      decode_reply_header(buffer, is_handshake, [&] { return socket_->get_peer_address(); });
  const ReplyHeader header = last_reply_header_.reply;
  const Tensor payload = allocate_records<char>(get_context(), header.payload_bytes);
  receive_bytes(payload);
  if (header.status == Status::waiting) return receive_reply();
  return {header, std::string(get_bytes(payload))};
}

void BlockingClient::wait_until(FunctionRef<bool()> is_done) {
  const Clock::time_point deadline = Clock::now() + timeout_;
  while (!is_done()) {
    if (!socket_->get_error_message().empty())
      throw_error<PeerError>("{}: {}", socket_->get_peer_address(), socket_->get_error_message());
    const Clock::time_point now = Clock::now();
    if (now >= deadline)
      throw_error<PeerError>("{}: no reply within {} s", socket_->get_peer_address(),
                             get_seconds(timeout_));
    loop_.process_events(std::chrono::ceil<Timeout>(deadline - now));
  }
}

}  // namespace gradshard::detail
