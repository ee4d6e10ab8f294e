#include "comm/tcp/socket.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/container/static_vector.hpp>
#include <mutex>
#include <optional>
#include <ranges>
#include <span>
#include <thread>
#include <vector>

#include "core/io/fork.h"

namespace gradshard::detail {
namespace {

namespace asio = boost::asio;
namespace ssl = asio::ssl;
using asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using PlainSocket = tcp::socket::rebind_executor<asio::io_context::executor_type>::other;
using Endpoints = tcp::resolver::results_type;

/// The most buffers that Asio passes to one system call.
constexpr std::size_t kMaxBufferCount = 64;
template <class Buffer>
using BufferList = boost::container::static_vector<Buffer, kMaxBufferCount>;

/// A FIFO queue of tensors. The front one may be partially transferred.
class TensorQueue {
 public:
  std::span<const Tensor> get_pending() const { return std::span(tensors_).subspan(front_index_); }
  /// The bytes of the front tensor that have been transferred.
  std::int64_t get_front_offset() const { return front_offset_; }

  void push_back(const Tensor& tensor) { tensors_.push_back(tensor); }

  void consume_bytes(std::size_t bytes) {
    front_offset_ += static_cast<std::int64_t>(bytes);
    for (; front_index_ < tensors_.size() && front_offset_ >= tensors_[front_index_].bytes();
         ++front_index_)
      front_offset_ -= tensors_[front_index_].bytes();
    if (2 * front_index_ >= tensors_.size())
      tensors_.erase(tensors_.begin(), tensors_.begin() + std::exchange(front_index_, 0));
  }

 private:
  std::vector<Tensor> tensors_;
  std::size_t front_index_ = 0;
  std::int64_t front_offset_ = 0;
};

bool is_loopback(const Endpoints& endpoints) {
  return std::ranges::all_of(
      endpoints, [](const auto& entry) { return entry.endpoint().address().is_loopback(); });
}

std::shared_ptr<ssl::context> make_tls_context(ssl::context::method role) {
  auto context = std::make_shared<ssl::context>(role);
  SSL_CTX_set_min_proto_version(context->native_handle(), TLS1_2_VERSION);
  return context;
}

/// Adds `path` to the error, which OpenSSL omits.
void load_pem(const Path& path, FunctionRef<void(asio::const_buffer)> load) {
  const File file = File::open(path);
  try {
    load(asio::buffer(file.read_text(0, file.size())));
  } catch (const boost::system::system_error& error) {
    throw_file_error(path, "cannot load the PEM file for TLS: {}", error.code().message());
  }
}

std::shared_ptr<ssl::context> make_client_context(const Path& ca_file) {
  auto context = make_tls_context(ssl::context::tls_client);
  if (ca_file.empty()) {
    context->set_default_verify_paths();
  } else {
    load_pem(ca_file, [&](asio::const_buffer pem) { context->add_certificate_authority(pem); });
  }
  context->set_verify_mode(ssl::verify_peer);
  return context;
}

std::shared_ptr<ssl::context> make_server_context(const TlsFiles& files) {
  auto context = make_tls_context(ssl::context::tls_server);
  // OpenSSL would otherwise prompt for the password of an encrypted key, without a timeout.
  context->set_password_callback(
      [](std::size_t, ssl::context::password_purpose) { return std::string(); });
  load_pem(files.certificate, [&](asio::const_buffer pem) { context->use_certificate_chain(pem); });
  load_pem(files.key,
           [&](asio::const_buffer pem) { context->use_private_key(pem, ssl::context::pem); });
  // Loading compares the two only if they have the same algorithm.
  if (SSL_CTX_check_private_key(context->native_handle()) != 1)
    throw_file_error(files.key, "it is not the private key of the certificate {}",
                     files.certificate.string());
  return context;
}

/// Keep-alive probes detect an unreachable peer of an idle connection within about 30 seconds.
void set_socket_options(PlainSocket& socket) {
  const auto set_option = [&](int level, int option, int value) {
    setsockopt(socket.native_handle(), level, option, &value, sizeof value);
  };
  set_option(IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(SOL_SOCKET, SO_KEEPALIVE, 1);
  set_option(IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set_option(IPPROTO_TCP, TCP_KEEPINTVL, 5);
  set_option(IPPROTO_TCP, TCP_KEEPCNT, 4);
  // An attempt to connect ends within about 10 seconds, before the backoff between SYNs grows long.
  set_option(IPPROTO_TCP, TCP_SYNCNT, 2);
}

/// Whether retransmissions or window probes have gone unanswered for 15 seconds. TCP itself would
/// retry for a quarter of an hour, up to two minutes apart. TCP_USER_TIMEOUT is no substitute: it
/// also disconnects a live peer that has paused reading.
bool is_peer_unreachable(PlainSocket& socket) {
  constexpr Timeout kAcknowledgementTimeout{15'000};
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.native_handle(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return (info.tcpi_retransmits > 1 || info.tcpi_probes > 1) &&
         Timeout(info.tcpi_last_ack_recv) >= kAcknowledgementTimeout;
}

bool has_unacknowledged_bytes(PlainSocket& socket) {
  int byte_count = 0;
  return ioctl(socket.native_handle(), SIOCOUTQ, &byte_count) == 0 && byte_count > 0;
}

/// Calls `open`, which opens `socket`. No child process inherits the socket.
void open_uninherited(auto& socket, FunctionRef<void()> open) {
  ForkHandler::get_instance().open_descriptor([&] {
    open();
    fcntl(socket.native_handle(), F_SETFD, FD_CLOEXEC);
    return socket.native_handle();
  });
}

void close_uninherited(auto& socket) {
  ForkHandler::get_instance().close_descriptor(socket.native_handle(), [&] {
    ErrorCode ignored;
    std::ignore = socket.close(ignored);
  });
}

Endpoints resolve_address(const Address& address, ErrorCode& error) {
  asio::io_context io;
  return tcp::resolver(io).resolve(address.host, std::to_string(address.port),
                                   tcp::resolver::numeric_service, error);
}

/// `getaddrinfo` has no timeout parameter and cannot be cancelled. So it runs on a detached thread,
/// which unlike Asio's resolver thread does not delay the destruction of `io`.
class DetachedResolver {
 public:
  using OnResolved = std::function<void(ErrorCode, const Endpoints&)>;

  explicit DetachedResolver(asio::io_context& io) { target_->io = &io; }
  DetachedResolver(const DetachedResolver&) = delete;
  DetachedResolver& operator=(const DetachedResolver&) = delete;
  ~DetachedResolver() {
    const std::scoped_lock lock(target_->mutex);
    target_->io = nullptr;
  }

  /// For a numeric host, `on_resolved` runs immediately. Otherwise it runs within `io`, if at all.
  void start_resolve(const Address& address, OnResolved on_resolved) const {
    ErrorCode parse_error;
    const tcp::endpoint endpoint(asio::ip::make_address(address.host, parse_error), address.port);
    if (!parse_error) return on_resolved({}, Endpoints::create(endpoint, address.host, {}));
    std::thread([target = target_, address, on_resolved = std::move(on_resolved)] {
      ErrorCode error;
      const Endpoints endpoints = resolve_address(address, error);
      const std::scoped_lock lock(target->mutex);
      if (target->io != nullptr) asio::post(*target->io, [=] { on_resolved(error, endpoints); });
    }).detach();
  }

 private:
  struct Target {
    std::mutex mutex;
    asio::io_context* io = nullptr;
  };

  std::shared_ptr<Target> target_ = std::make_shared<Target>();
};

Address to_address(const tcp::endpoint& endpoint) {
  return {endpoint.address().to_string(), endpoint.port()};
}

}  // namespace

struct EventLoop::State {
  asio::io_context io{1};
  asio::executor_work_guard<asio::io_context::executor_type> work_guard{io.get_executor()};
  std::optional<asio::signal_set> signals;
  DetachedResolver resolver{io};
};

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

bool EventLoop::process_events(Timeout timeout) {
  asio::io_context& io = state_->io;
  const std::size_t handler_count = timeout > Timeout::zero() ? io.run_one_for(timeout) : 0;
  return handler_count + io.poll() > 0;
}

void EventLoop::wake() {
  asio::post(state_->io, [] {});
}

void EventLoop::set_termination_handler(std::function<void()> handler) {
  state_->signals.emplace(state_->io, SIGTERM, SIGINT)
      .async_wait([handler = std::move(handler)](ErrorCode error, int /*signal*/) {
        if (!error) handler();
      });
}

struct Socket::State : std::enable_shared_from_this<State> {
  explicit State(PlainSocket socket)
      : plain(std::move(socket)), peer_check_timer(plain.get_executor()) {}

  void record_error(ErrorCode error) {
    const bool is_eof = error == asio::error::eof || error == ssl::error::stream_truncated;
    error_message = is_eof ? "the connection was closed" : error.message();
    on_event();
  }

  void set_open() {
    is_open = true;
    on_event();
    start_read();
    start_write();
  }

  void create_tls_client(const std::string& host) {
    if (!context) context = make_client_context({});
    SSL* session = tls.emplace(plain, *context).native_handle();
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(session), host.c_str()) != 1) {
      SSL_set1_host(session, host.c_str());
      SSL_set_tlsext_host_name(session, host.c_str());
    }
  }

  /// Tries `endpoint` and those after it, in order. If there is none, it records `error`.
  void start_connect(const Endpoints::const_iterator& endpoint, ErrorCode error) {
    if (is_closed) return;
    if (endpoint == Endpoints::const_iterator()) return record_error(error);
    close_uninherited(plain);
    open_uninherited(plain,
                     [&] { std::ignore = plain.open(endpoint->endpoint().protocol(), error); });
    if (error) return start_connect(std::next(endpoint), error);
    set_socket_options(plain);
    plain.async_connect(*endpoint, [this, self = shared_from_this(), endpoint](ErrorCode result) {
      if (result) return start_connect(std::next(endpoint), result);
      tls ? start_tls_handshake(ssl::stream_base::client) : set_open();
    });
  }

  /// Keep-alive sends no probes while bytes are unacknowledged, so this checks the peer meanwhile.
  void start_peer_check() {
    constexpr Timeout kCheckInterval{2500};
    if (is_closed || std::exchange(is_checking_peer, true)) return;
    peer_check_timer.expires_after(kCheckInterval);
    peer_check_timer.async_wait([this, self = shared_from_this()](ErrorCode error) {
      is_checking_peer = false;
      if (error || !has_unacknowledged_bytes(plain)) return;
      is_peer_unreachable(plain) ? record_error(asio::error::timed_out) : start_peer_check();
    });
  }

  void start_tls_handshake(ssl::stream_base::handshake_type role) {
    start_peer_check();
    tls->async_handshake(role, [this, self = shared_from_this()](ErrorCode error) {
      if (!error) return set_open();
      record_error(error);
      has_tls_verification_failed = error.category() == asio::error::get_ssl_category();
      const long verify_result = SSL_get_verify_result(tls->native_handle());
      if (ERR_GET_REASON(error.value()) == SSL_R_WRONG_VERSION_NUMBER)
        error_message = "the peer does not use TLS";
      if (verify_result != X509_V_OK) error_message = X509_verify_cert_error_string(verify_result);
    });
  }

  /// One system call fills the pending tensors and then `read_ahead_buffer`, which later tensors
  /// are filled from. A read is pending whenever that is empty, which also detects a closed
  /// connection.
  void start_read() {
    const auto get_receive_buffer = [&] {
      const Tensor& first = receive_queue.get_pending().front();
      return asio::buffer(first.mutable_raw(), first.bytes()) + receive_queue.get_front_offset();
    };
    while (buffered_bytes.size() > 0 && !receive_queue.get_pending().empty()) {
      const std::size_t bytes = asio::buffer_copy(get_receive_buffer(), buffered_bytes);
      buffered_bytes += bytes;
      receive_queue.consume_bytes(bytes);
    }
    if (is_reading || buffered_bytes.size() > 0 || !is_open || !error_message.empty()) return;

    is_reading = true;
    read_buffers.clear();
    for (const Tensor& tensor : receive_queue.get_pending() | std::views::take(kMaxBufferCount - 1))
      read_buffers.emplace_back(tensor.mutable_raw(), tensor.bytes());
    read_buffers.push_back(asio::buffer(read_ahead_buffer));
    read_buffers.front() += receive_queue.get_front_offset();
    const std::span<const asio::mutable_buffer> target(read_buffers.data(), read_buffers.size());
    const std::size_t direct_capacity = asio::buffer_size(target) - read_ahead_buffer.size();
    const auto on_read = [this, self = shared_from_this(), direct_capacity](ErrorCode error,
                                                                            std::size_t bytes) {
      is_reading = false;
      if (error) return record_error(error);
      record_progress(bytes);
      const std::size_t direct_bytes = std::min(bytes, direct_capacity);
      receive_queue.consume_bytes(direct_bytes);
      buffered_bytes = asio::buffer(read_ahead_buffer.data(), bytes - direct_bytes);
      start_read();
    };
    tls ? tls->async_read_some(target, on_read) : plain.async_read_some(target, on_read);
  }

  /// An error stops only the writes: the peer's final error message may still be readable.
  void start_write() {
    if (is_writing || send_queue.get_pending().empty() || !is_open) return;
    is_writing = true;
    start_peer_check();
    write_buffers.clear();
    for (const Tensor& tensor : send_queue.get_pending() | std::views::take(kMaxBufferCount))
      write_buffers.emplace_back(tensor.raw(), tensor.bytes());
    write_buffers.front() += send_queue.get_front_offset();
    const std::span<const asio::const_buffer> buffers(write_buffers.data(), write_buffers.size());
    const auto on_written = [this, self = shared_from_this()](ErrorCode error, std::size_t bytes) {
      if (error) return;
      is_writing = false;
      record_progress(bytes);
      send_queue.consume_bytes(bytes);
      start_write();
    };
    tls ? tls->async_write_some(buffers, on_written) : plain.async_write_some(buffers, on_written);
  }

  // Fewer bytes do not count as progress, or a slow peer could hold memory indefinitely.
  void record_progress(std::size_t bytes) {
    constexpr std::size_t kMinProgressBytes = 1 << 20;
    on_event();
    uncounted_bytes += bytes;
    if (uncounted_bytes < kMinProgressBytes) return;
    uncounted_bytes = 0;
    last_progress_time = Clock::now();
  }

  void enqueue(TensorQueue& queue, const Tensor& tensor) {
    if (tensor.numel() == 0) return;
    if (receive_queue.get_pending().empty() || &queue == &send_queue)
      last_progress_time = Clock::now();
    queue.push_back(tensor);
  }

  PlainSocket plain;
  asio::steady_timer peer_check_timer;
  std::shared_ptr<ssl::context> context;
  std::optional<ssl::stream<PlainSocket&>> tls;
  std::function<void()> on_event = [] {};
  std::string peer_address;
  std::string error_message;
  Clock::time_point last_progress_time = Clock::now();
  std::size_t uncounted_bytes = 0;
  TensorQueue receive_queue;
  TensorQueue send_queue;
  BufferList<asio::mutable_buffer> read_buffers;  ///< Of the pending read.
  BufferList<asio::const_buffer> write_buffers;
  std::array<unsigned char, 16 << 10> read_ahead_buffer{};
  asio::const_buffer buffered_bytes;  ///< The unread part of `read_ahead_buffer`.
  bool is_open = false;
  bool has_tls_verification_failed = false;
  bool is_reading = false;
  bool is_writing = false;
  bool is_checking_peer = false;
  bool is_closed = false;
};

namespace {

std::unique_ptr<Socket> start_client(EventLoop& loop, const Address& address, const Path& ca_file,
                                     bool uses_tls_if_remote) {
  const auto state = std::make_shared<Socket::State>(PlainSocket(loop.get_state().io));
  state->peer_address = address.to_string();
  if (!ca_file.empty()) state->context = make_client_context(ca_file);
  // The resolver's thread must not own the state, whose socket belongs to `loop`.
  const auto on_resolved = [weak_state = std::weak_ptr(state), host = address.host,
                            uses_tls_if_remote](ErrorCode error, const Endpoints& endpoints) {
    const std::shared_ptr<Socket::State> connecting = weak_state.lock();
    if (!connecting) return;
    if (connecting->context || (uses_tls_if_remote && !is_loopback(endpoints)))
      connecting->create_tls_client(host);
    connecting->start_connect(endpoints.begin(), error);
  };
  loop.get_state().resolver.start_resolve(address, on_resolved);
  return std::make_unique<Socket>(state);
}

}  // namespace

std::unique_ptr<Socket> Socket::connect(EventLoop& loop, const Address& address,
                                        const Path& ca_file) {
  return start_client(loop, address, ca_file, /*uses_tls_if_remote=*/true);
}

std::unique_ptr<Socket> Socket::connect_without_tls(EventLoop& loop, const Address& address) {
  return start_client(loop, address, {}, /*uses_tls_if_remote=*/false);
}

// NOLINTNEXTLINE(bugprone-exception-escape): cancelling a timer cannot fail
Socket::~Socket() {
  set_event_handler([] {});  // The cancelled operations still complete.
  state_->is_closed = true;
  state_->peer_check_timer.cancel();
  close_uninherited(state_->plain);
}

void Socket::set_event_handler(std::function<void()> handler) {
  state_->on_event = std::move(handler);
}

void Socket::send(const Tensor& data) { state_->enqueue(state_->send_queue, data); }
void Socket::flush() { state_->start_write(); }

void Socket::receive(const Tensor& buffer) {
  state_->enqueue(state_->receive_queue, buffer);
  state_->start_read();
}

std::size_t Socket::get_pending_send_count() const {
  return state_->send_queue.get_pending().size();
}
std::size_t Socket::get_pending_receive_count() const {
  return state_->receive_queue.get_pending().size();
}
bool Socket::is_open() const { return state_->is_open; }
bool Socket::is_encrypted() const { return state_->tls.has_value(); }
const std::string& Socket::get_error_message() const { return state_->error_message; }
bool Socket::has_tls_verification_failed() const { return state_->has_tls_verification_failed; }
Clock::time_point Socket::get_last_progress_time() const { return state_->last_progress_time; }
const std::string& Socket::get_peer_address() const { return state_->peer_address; }

struct Listener::State : std::enable_shared_from_this<State> {
  State(asio::io_context& io, OnAccept on_accept)
      : io(io), acceptor(io), retry_timer(io), on_accept(std::move(on_accept)) {}

  void start_listening(const Address& address, bool requires_loopback) {
    try {
      ErrorCode resolve_error;
      const Endpoints endpoints = resolve_address(address, resolve_error);
      if (resolve_error) throw boost::system::system_error(resolve_error);
      if (requires_loopback && !is_loopback(endpoints)) {
        throw_error("non-loopback listen address {} needs TLS: pass --tls-cert and --tls-key",
                    address.to_string());
      }
      open_uninherited(acceptor,
                       [&] { acceptor = tcp::acceptor(io, endpoints.begin()->endpoint()); });
    } catch (const boost::system::system_error& error) {
      throw_error<Error>("cannot listen on {}: {}", address.to_string(), error.code().message());
    }
    start_accept();
  }

  void start_accept() {
    const auto on_connection = [this, self = shared_from_this()](ErrorCode error,
                                                                 PlainSocket socket) {
      if (!acceptor.is_open()) return;
      if (!error) {
        on_accept(create_accepted_socket(std::move(socket)));
        return start_accept();
      }
      retry_timer.expires_after(Timeout(100));  // For example, after EMFILE.
      retry_timer.async_wait([self](ErrorCode) { self->start_accept(); });
    };
    acceptor.async_accept(io, on_connection);
  }

  std::unique_ptr<Socket> create_accepted_socket(PlainSocket socket) const {
    const auto state = std::make_shared<Socket::State>(PlainSocket(io));
    open_uninherited(state->plain, [&] { state->plain = std::move(socket); });
    ErrorCode ignored;
    state->peer_address = to_address(state->plain.remote_endpoint(ignored)).to_string();
    set_socket_options(state->plain);
    state->context = context;
    const auto on_first_byte = [state](ErrorCode error, std::size_t /*bytes*/) {
      if (error) return state->record_error(error);
      if (state->read_ahead_buffer[0] != SSL3_RT_HANDSHAKE) return state->set_open();
      state->tls.emplace(state->plain, *state->context);
      state->start_tls_handshake(ssl::stream_base::server);
    };
    if (context) {
      state->plain.async_receive(asio::buffer(state->read_ahead_buffer, 1),
                                 PlainSocket::message_peek, on_first_byte);
    } else {
      state->set_open();
    }
    return std::make_unique<Socket>(state);
  }

  asio::io_context& io;
  tcp::acceptor acceptor;
  asio::steady_timer retry_timer;
  OnAccept on_accept;
  std::shared_ptr<ssl::context> context;
};

Listener::Listener(EventLoop& loop, const Address& address, const TlsFiles& tls, OnAccept on_accept)
    : state_(std::make_shared<State>(loop.get_state().io, std::move(on_accept))) {
  if (!tls.certificate.empty()) state_->context = make_server_context(tls);
  state_->start_listening(address, /*requires_loopback=*/!state_->context);
}

Listener::Listener(EventLoop& loop, const Address& address, OnAccept on_accept)
    : state_(std::make_shared<State>(loop.get_state().io, std::move(on_accept))) {
  state_->start_listening(address, /*requires_loopback=*/false);
}

Listener::~Listener() { close_uninherited(state_->acceptor); }

Address Listener::get_address() const { return to_address(state_->acceptor.local_endpoint()); }

}  // namespace gradshard::detail
