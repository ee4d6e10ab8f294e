#include "worker/client/shard_connection.h"

#include <algorithm>

#include "comm/log.h"
#include "comm/tcp/tcp_transport.h"
#include "server/protocol/handshake.h"

namespace gradshard::detail {

ShardConnection::ShardConnection(Node& node, const Catalog& catalog, int shard_index)
    : node_(node),
      catalog_(catalog),
      shard_index_(shard_index),
      rank_(node.get_topology().get_shard_rank(shard_index)) {}

void ShardConnection::post_request(PendingCall& call, bool is_commit) {
  ++call.awaited_reply_count;
  requests_.push_back({&call, is_commit});
  if (has_sent_handshake_ || node_.get_service() == nullptr) send_request(requests_.back());
}

void ShardConnection::send_request(const InFlightRequest& request) {
  Context& context = node_.get_context();
  Messenger& messenger = node_.get_messenger();
  if (!request.is_commit)
    return request.call->send_request(context, messenger, catalog_, shard_index_, rank_);
  const RequestHeader commit{.operation = Operation::commit,
                             .transaction_id = request.call->header.transaction_id};
  messenger.send(rank_, Channel::request, encode_record(context, commit));
}

void ShardConnection::poll_replies() {
  Messenger& messenger = node_.get_messenger();
  while (!requests_.empty() && ensure_connected() &&
         !messenger.is_receiving(rank_, Channel::reply)) {
    switch (state_) {
      case State::idle:
        header_buffer_ = allocate_records<char>(node_.get_context(),
                                                get_reply_header_bytes(setup_ == Setup::handshake));
        messenger.receive(rank_, Channel::reply, header_buffer_);
        state_ = State::reading_header;
        break;
      case State::reading_header:
        receive_body();
        state_ = State::reading_body;
        break;
      case State::reading_body:
        state_ = State::idle;
        handle_reply();
        break;
    }
  }
}

void ShardConnection::receive_body() {
  header_ =
      decode_reply_header(header_buffer_, setup_ == Setup::handshake, [&] { return get_name(); });
  payload_ = allocate_records<char>(node_.get_context(), header_.reply.payload_bytes);
  node_.get_messenger().receive(rank_, Channel::reply, payload_);
  const PendingCall& call = *requests_.front().call;
  if (setup_ == Setup::done && header_.reply.status == Status::ok &&
      call.header.operation == Operation::pull) {
    call.receive_rows(node_.get_messenger(), catalog_, shard_index_, rank_);
  }
}

void ShardConnection::handle_reply() {
  Reply reply{header_.reply, std::string(get_bytes(payload_))};
  if (reply.header.status == Status::waiting) {
    delay_reason_ = "which is waiting for " + reply.payload;
    has_progress_notice_ |= reply.header.flags.is_progressing;
    return;
  }
  const bool has_setup_failed = setup_ != Setup::done && !reply.is_ok();
  if (has_setup_failed && !join_)
    throw_error("{} rejected this client: {}", get_name(), reply.payload);
  is_terminated_ = has_setup_failed || reply.header.status == Status::terminated;
  if (is_terminated_)
    throw_error<PeerError>("{} terminated the session: {}", get_name(), reply.payload);
  delay_reason_.clear();
  if (setup_ != Setup::done) {
    setup_ = setup_ == Setup::handshake && has_sent_join_ ? Setup::join : Setup::done;
    return;
  }

  backoff_ = {};
  last_reply_ = header_;
  if (join_)
    join_->log_sequence_number = std::max(join_->log_sequence_number, header_.log_sequence_number);
  PendingCall& call = *requests_.front().call;
  requests_.erase(requests_.begin());
  call.add_reply(shard_index_, node_.get_topology().shard_count, std::move(reply),
                 [&] { return get_name(); });
  if (shard_index_ == 0) call.step_count = header_.worker_step_count;
  --call.awaited_reply_count;
}

bool ShardConnection::ensure_connected() {
  if (node_.get_service() == nullptr) return true;
  TcpTransport& tcp = node_.get_service()->transport;
  if (tcp.get_socket(rank_) == nullptr) {
    if (Clock::now() < retry_time_) return false;
    tcp.open_connection(rank_);
  }
  const Socket& socket = *tcp.get_socket(rank_);
  if (socket.has_tls_verification_failed())
    throw_error<PeerError>("TLS with {} failed: {}", get_name(), socket.get_error_message());
  // The bytes that arrived before a failure are valid, and may contain its cause.
  if (!socket.get_error_message().empty() && (!has_sent_handshake_ || socket.is_receiving())) {
    disconnect();
  } else if (!has_sent_handshake_ && socket.is_open()) {
    send_handshake();
  }
  return has_sent_handshake_;
}

// The token is read only now, as a service creates it on its first start.
void ShardConnection::send_handshake() {
  const Node::ServiceAccess& service = *node_.get_service();
  Context& context = node_.get_context();
  const auto send_bytes = [&](const Tensor& bytes) {
    node_.get_messenger().send(rank_, Channel::request, bytes);
  };
  send_bytes(encode_handshake(context,
                              service.token.empty() ? find_token(service.access) : service.token));
  has_sent_join_ = join_.has_value();
  if (join_)
    std::ranges::for_each(encode_request(context, {{Operation::join}, serialize_json(*join_)}),
                          send_bytes);
  setup_ = Setup::handshake;
  has_sent_handshake_ = true;
  for (const InFlightRequest& request : requests_) send_request(request);
}

void ShardConnection::disconnect() {
  constexpr Timeout kMaxBackoff{500};
  TcpTransport& tcp = node_.get_service()->transport;
  const std::string failure = tcp.get_socket(rank_)->get_error_message();
  delay_reason_ = "which cannot be reached: " + failure;
  tcp.close_connection(rank_);
  node_.get_messenger().poll();
  has_sent_handshake_ = false;
  state_ = State::idle;

  retry_time_ = Clock::now() + backoff_;
  const Timeout next_backoff = std::min(2 * backoff_ + Timeout(5), kMaxBackoff);
  if (std::exchange(backoff_, next_backoff) < kMaxBackoff && next_backoff == kMaxBackoff)
    log_warning(fmt::format("{} cannot be reached: {}. Retrying", get_name(), failure));
}

std::string ShardConnection::get_address() const {
  return node_.get_service()->transport.get_address(rank_).to_string();
}

std::string ShardConnection::get_name() const {
  if (node_.get_service() == nullptr) return fmt::format("server rank {}", rank_);
  return fmt::format("shard {} at {}", shard_index_, get_address());
}

std::string ShardConnection::describe_delay() const {
  return delay_reason_.empty() ? get_name() : get_name() + ", " + delay_reason_;
}

}  // namespace gradshard::detail
