#include "comm/tcp/socket_transport.h"

#include <algorithm>
#include <utility>

#include "comm/message_matcher.h"
#include "comm/tcp/socket_mesh.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

class SocketTransport final : public JobTransport {
 public:
  SocketTransport(const Rendezvous& rendezvous, Timeout timeout, GpuTransport requested_transport,
                  const std::function<bool()>& is_interrupted)
      : JobTransport("Cluster::from_rendezvous", timeout, requested_transport),
        rank_(rendezvous.rank),
        rank_count_(rendezvous.size),
        connections_(connect_mesh(loop_, rendezvous, timeout, is_interrupted)) {}

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return rank_count_; }

  void start_transfer(Transfer transfer) override {
    has_progressed_ = true;
    if (transfer.peer != rank_) {
      TransportSocket& connection =
          connections_[get_connection_index(transfer.peer, transfer.channel)];
      connection.start_transfer(std::move(transfer));
    } else if (transfer.direction == Direction::send) {
      local_messages_.add_message(transfer.channel, transfer.data);
      local_sends_.push_back(std::move(transfer));
    } else {
      local_messages_.add_receive(std::move(transfer));
    }
  }

  void poll(FunctionRef<void(const Transfer&)> on_done) override {
    bool has_completed = false;
    const auto report_transfer = [&](const Transfer& transfer) {
      has_completed = true;
      on_done(transfer);
    };
    has_progressed_ |= advance_connections(loop_, connections_, Timeout::zero());
    std::ranges::for_each(local_sends_, report_transfer);
    local_sends_.clear();
    local_messages_.complete_receives(report_transfer);
    bool has_failed_socket = false;
    for (TransportSocket& connection : connections_) {
      connection.report_completed_transfers(report_transfer);
      if (!has_failed(connection)) continue;
      connection.discard_sends(report_transfer);
      has_failed_socket = true;
    }
    // The caller sees what has arrived first, as that may be the cause of the peer's exit.
    if (has_failed_socket && !has_completed && !is_aborted()) check_receiving_connections();
  }

  // Waking a blocked thread takes longer than a small round trip, so a short wait is left to the
  // caller, which spins and yields.
  bool wait_for_event() override {
    constexpr std::chrono::milliseconds kSpinDuration{1};
    const Clock::time_point now = Clock::now();
    if (std::exchange(has_progressed_, false)) {
      last_progress_time_ = now;
      return true;
    }
    if (now - last_progress_time_ < kSpinDuration) return false;
    has_progressed_ = advance_connections(loop_, connections_, kEventTimeout);
    return true;
  }

 private:
  static bool has_failed(const TransportSocket& connection) {
    return connection.socket && !connection.socket->get_error_message().empty();
  }

  void check_receiving_connections() const {
    for (int index = 0; index < std::ssize(connections_); ++index) {
      const Socket* socket = connections_[index].socket.get();
      if (!has_failed(connections_[index]) || !socket->is_receiving()) continue;
      throw_error<PeerError>("rank {} lost its connection to rank {} at {}: {}", rank_,
                             index / kChannelCount, socket->get_peer_address(),
                             socket->get_error_message());
    }
  }

  // No transfer between shards is pending during a collective operation, so it uses their sockets.
  void exchange_records(const Tensor& records) override {
    std::vector<Socket*> sockets;
    for (int peer = 0; peer < rank_count_; ++peer) {
      if (peer == rank_) continue;
      Socket& socket = *connections_[get_connection_index(peer, Channel::between_shards)].socket;
      socket.send(records[rank_]);
      socket.flush();
      socket.receive(records[peer]);
      sockets.push_back(&socket);
    }
    const auto is_idle = [](const Socket* socket) {
      return !socket->is_sending() && !socket->is_receiving();
    };
    advance_connections(loop_, connections_,
                        Timeout::zero());  // Peers may need queued sends first.
    wait_for_all_ranks([&] {
      if (std::ranges::all_of(sockets, is_idle)) return PollResult::done;
      check_receiving_connections();
      loop_.process_events(kEventTimeout);
      return PollResult::progressed;
    });
  }

  EventLoop loop_;
  int rank_;
  int rank_count_;
  std::vector<TransportSocket> connections_;
  MessageMatcher local_messages_;
  std::vector<Transfer> local_sends_;  // Done, but not reported yet.
  bool has_progressed_ = false;        // Since the last `wait_for_event`.
  Clock::time_point last_progress_time_;
};

}  // namespace

std::unique_ptr<JobTransport> make_socket_transport(const Rendezvous& rendezvous, Timeout timeout,
                                                    GpuTransport requested_transport,
                                                    const std::function<bool()>& is_interrupted) {
  return std::make_unique<SocketTransport>(rendezvous, timeout, requested_transport,
                                           is_interrupted);
}

}  // namespace gradshard::detail
