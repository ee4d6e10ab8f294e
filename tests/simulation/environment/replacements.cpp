// Replaces comm/tcp/socket.cpp and core/io/random.cpp at link time. It must define every function
// of theirs that the library calls, or the linker adds the originals and reports duplicates.

#include <list>

#include "comm/tcp/socket.h"
#include "core/io/random.h"
#include "tests/simulation/environment/environment.h"

namespace gradshard::detail {

using simulation::Duration;
using simulation::Endpoint;
using simulation::Environment;
using simulation::Process;

std::uint64_t generate_random_number() { return Environment::get_instance().random.draw_bits(); }
std::string generate_unique_name() { return fmt::format("{:016x}", generate_random_number()); }

struct EventLoop::State {
  Process& process = *Environment::get_current_process();
  /// One for each socket and listener.
  std::list<std::function<void()>> pollers;
  std::function<void()> termination_handler;
};

namespace {

simulation::Network& get_network() { return Environment::get_instance().network; }

/// While it exists, each `process_events` of `loop` calls `poll`.
class PollRegistration {
 public:
  PollRegistration(EventLoop& loop, std::function<void()> poll)
      : pollers_(loop.get_state().pollers),
        position_(pollers_.insert(pollers_.end(), std::move(poll))) {}
  PollRegistration(const PollRegistration&) = delete;
  PollRegistration& operator=(const PollRegistration&) = delete;
  ~PollRegistration() { pollers_.erase(position_); }

 private:
  std::list<std::function<void()>>& pollers_;
  std::list<std::function<void()>>::iterator position_;
};

}  // namespace

EventLoop::EventLoop() : state_(std::make_unique<State>()) {}
EventLoop::~EventLoop() = default;

bool EventLoop::process_events(Timeout timeout) {
  // Even a poll takes time, so a process that spins cannot stop the clock.
  constexpr Duration kMinWait{2};
  constexpr Timeout kMaxWait = std::chrono::hours(1);
  Process& process = state_->process;
  const bool has_event = process.wait(std::max<Duration>(std::min(timeout, kMaxWait), kMinWait));
  process.throw_if_killed();
  if (process.consume_termination_signal()) state_->termination_handler();
  for (const auto& poll : state_->pollers) poll();
  return has_event;
}

void EventLoop::wake() { state_->process.notify(); }

void EventLoop::set_termination_handler(std::function<void()> handler) {
  state_->termination_handler = std::move(handler);
}

struct Socket::State {
  State(EventLoop& loop, Endpoint& endpoint, std::string peer_address)
      : endpoint(endpoint),
        peer_address(std::move(peer_address)),
        registration(loop, [this] { poll(); }) {}

  void poll() {
    const bool has_event = written_count > 0 || is_open != endpoint.is_connected ||
                           !endpoint.receive_buffer.empty() || endpoint.has_end_of_stream;
    if (has_event) on_event();
    send_queue.erase(send_queue.begin(), send_queue.begin() + std::exchange(written_count, 0));
    is_open = endpoint.is_connected;
    read();
    if (is_at_end_of_stream()) error_message = "the connection was closed";
  }

  bool is_at_end_of_stream() const {
    return endpoint.has_end_of_stream && endpoint.receive_buffer.empty();
  }

  void read() {
    std::string& bytes = endpoint.receive_buffer;
    while (!bytes.empty() && !receive_queue.empty()) {
      const Tensor& tensor = receive_queue.front();
      const std::size_t size = bytes.copy(static_cast<char*>(tensor.mutable_raw()) + receive_offset,
                                          tensor.bytes() - receive_offset);
      bytes.erase(0, size);
      receive_offset += static_cast<std::int64_t>(size);
      if (receive_offset < tensor.bytes()) return;
      receive_queue.pop_front();
      receive_offset = 0;
    }
  }

  /// As with a real socket, the next `poll` reports the completion.
  void write() {
    if (!is_open || written_count == std::ssize(send_queue)) return;
    std::string bytes;
    for (; written_count < std::ssize(send_queue); ++written_count) {
      const Tensor& tensor = send_queue[written_count];
      bytes.append(static_cast<const char*>(tensor.raw()), tensor.bytes());
    }
    get_network().send(endpoint, bytes);
    endpoint.owner->notify();
  }

  Endpoint& endpoint;
  std::string peer_address;
  PollRegistration registration;
  std::function<void()> on_event = [] {};
  std::vector<Tensor> send_queue;
  std::ptrdiff_t written_count = 0;  ///< Of `send_queue`.
  std::deque<Tensor> receive_queue;
  std::int64_t receive_offset = 0;  ///< In the first tensor of `receive_queue`.
  bool is_open = endpoint.is_connected;
  std::string error_message;
  Clock::time_point last_progress_time = Clock::now();
};

std::unique_ptr<Socket> Socket::connect(EventLoop& loop, const Address& address,
                                        const Path& /*ca_file*/) {
  return std::make_unique<Socket>(
      std::make_shared<State>(loop, get_network().connect(address.port), address.to_string()));
}

Socket::~Socket() { get_network().close(state_->endpoint); }

void Socket::set_event_handler(std::function<void()> handler) {
  state_->on_event = std::move(handler);
}

void Socket::send(const Tensor& data) {
  if (data.numel() == 0) return;
  state_->last_progress_time = Clock::now();
  state_->send_queue.push_back(data);
}

void Socket::flush() { state_->write(); }

void Socket::receive(const Tensor& buffer) {
  if (buffer.numel() == 0) return;
  if (state_->receive_queue.empty()) state_->last_progress_time = Clock::now();
  state_->receive_queue.push_back(buffer);
  state_->read();
  if (state_->is_at_end_of_stream()) state_->endpoint.owner->notify();
}

std::size_t Socket::get_pending_send_count() const { return state_->send_queue.size(); }
std::size_t Socket::get_pending_receive_count() const { return state_->receive_queue.size(); }
bool Socket::is_open() const { return state_->is_open; }
const std::string& Socket::get_error_message() const { return state_->error_message; }
Clock::time_point Socket::get_last_progress_time() const { return state_->last_progress_time; }
const std::string& Socket::get_peer_address() const { return state_->peer_address; }

// NOLINTBEGIN(readability-convert-member-functions-to-static)
bool Socket::is_encrypted() const { return false; }
bool Socket::has_tls_verification_failed() const { return false; }
// NOLINTEND(readability-convert-member-functions-to-static)

struct Listener::State {
  State(EventLoop& loop, Address address, OnAccept on_accept)
      : loop(loop),
        address(std::move(address)),
        on_accept(std::move(on_accept)),
        registration(loop, [this] { poll(); }) {}

  void poll() {
    while (Endpoint* endpoint = get_network().accept(address.port)) {
      const std::string peer_address = fmt::format("#{}", endpoint->connection_id);
      on_accept(
          std::make_unique<Socket>(std::make_shared<Socket::State>(loop, *endpoint, peer_address)));
    }
  }

  EventLoop& loop;
  Address address;
  OnAccept on_accept;
  PollRegistration registration;
};

Listener::Listener(EventLoop& loop, const Address& address, const TlsFiles& /*tls*/,
                   OnAccept on_accept)
    : state_(std::make_shared<State>(loop, address, std::move(on_accept))) {
  get_network().listen(address.port);
}

Listener::~Listener() { get_network().stop_listening(state_->address.port); }

Address Listener::get_address() const { return state_->address; }

}  // namespace gradshard::detail
