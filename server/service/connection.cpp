#include "server/service/connection.h"

#include "comm/log.h"
#include "server/protocol/handshake.h"
#include "server/service/http.h"

namespace gradshard::detail {
namespace {

constexpr Timeout kHandshakeTimeout = std::chrono::seconds(10);
constexpr std::size_t kMaxHttpHeaderBytes = 8192;
constexpr std::int64_t kReplyChunkBytes = 256 << 10;
constexpr const char* kWrongToken = "the token is not this service's";

}  // namespace

Connection::Connection(ServiceContext& service, std::unique_ptr<Socket> socket)
    : context_(service.shard.get_engine().get_context()),
      service_(service),
      socket_(std::move(socket)) {
  service.active_connections.push_back(this);
  socket_->set_event_handler([this] { resume_polling(); });
  receive_bytes(State::header, sizeof(HandshakeHeader));
}

Connection::~Connection() {
  if (session_) service_.dispatcher.remove_session(*session_);
  std::erase(service_.active_connections, this);
}

bool Connection::suspend_if_idle() {
  is_suspended_ =
      session_ && session_->is_awaiting_request() && socket_->get_error_message().empty();
  if (is_suspended_) service_.dispatcher.suspend_session(*session_);
  return is_suspended_;
}

void Connection::resume_polling() {
  if (!std::exchange(is_suspended_, false)) return;
  service_.active_connections.push_back(this);
  service_.dispatcher.resume_session(*session_);
}

void Connection::receive_bytes(State state, std::int64_t byte_count) {
  state_ = state;
  socket_->receive(buffer_ = allocate_records<char>(context_, byte_count));
}

bool Connection::process_handshake() {
  bool has_progressed = false;
  for (; state_ < State::session && !socket_->is_receiving(); has_progressed = true) {
    if (state_ == State::header) {
      handle_header();
    } else {
      state_ == State::token ? handle_token() : handle_http_bytes();
    }
  }
  return has_progressed;
}

bool Connection::should_close(Clock::time_point now) const {
  const Timeout stall_timeout = service_.limits.stall_timeout;
  const bool has_stalled =
      is_transferring() && now - socket_->get_last_progress_time() > stall_timeout;
  // A peer that has finished sending may still read the reply.
  if (state_ == State::closing) return !socket_->is_sending() || has_stalled;
  if (!socket_->get_error_message().empty()) return true;
  if (session_) return has_stalled || (session_->is_terminated() && !session_->has_output());
  return socket_->is_receiving() && now - accept_time_ > std::min(kHandshakeTimeout, stall_timeout);
}

void Connection::handle_header() {
  const HandshakeHeader header = get_records<HandshakeHeader>(buffer_).front();
  if (header.magic != HandshakeHeader::kMagic) return handle_http_bytes();
  if (header.version != kProtocolVersion) {
    return reject_handshake(
        fmt::format("protocol version mismatch: the client has version {}, and the service version "
                    "{}; upgrade the older of the two",
                    header.version, kProtocolVersion));
  }
  if (header.token_bytes > kMaxTokenBytes) return reject_handshake(kWrongToken);
  receive_bytes(State::token, header.token_bytes);
}

void Connection::handle_token() {
  if (lacks_tls())
    return reject_handshake(
        "the service uses TLS, which on loopback requires ca_file or GRADSHARD_CA_FILE");
  const Access access = service_.tokens.get_access(get_bytes(buffer_));
  if (access == Access::none) return reject_handshake(kWrongToken);
  const int max_count = service_.limits.max_count;
  if (service_.dispatcher.count_sessions(access) >= max_count)
    return reject_handshake(
        fmt::format("the service has reached --max-connections={} for this token", max_count));
  socket_->send(encode_handshake_reply(context_, {}));
  state_ = State::session;
  service_.dispatcher.add_session(session_.emplace(service_.shard, *socket_, access,
                                                   socket_->get_peer_address(), kReplyChunkBytes,
                                                   [this] { resume_polling(); }));
}

void Connection::handle_http_bytes() {
  http_header_ += get_bytes(buffer_);
  const bool may_be_http = http_header_.front() >= 'A' && http_header_.front() <= 'Z';
  if (may_be_http && !http_header_.ends_with("\r\n\r\n") &&
      http_header_.size() < kMaxHttpHeaderBytes)
    return receive_bytes(State::http, 1);
  socket_->send(encode_bytes(context_, handle_http_request(service_, http_header_, lacks_tls())));
  state_ = State::closing;
}

void Connection::reject_handshake(const std::string& reason) {
  log_info(fmt::format("rejecting {}: {}", socket_->get_peer_address(), reason));
  socket_->send(
      encode_handshake_reply(context_, Reply::from_error({Status::invalid_argument, reason})));
  state_ = State::closing;
}

}  // namespace gradshard::detail
