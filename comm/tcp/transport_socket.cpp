#include "comm/tcp/transport_socket.h"

#include <algorithm>
#include <utility>

namespace gradshard::detail {

void TransportSocket::start_transfer(Transfer transfer) {
  if (transfer.direction == Direction::send) {
    socket->send(transfer.data);
  } else {
    socket->receive(transfer.data);
  }
  unreported_transfers_[std::to_underlying(transfer.direction)].push_back(std::move(transfer));
}

std::ptrdiff_t TransportSocket::get_completed_count(Direction direction) const {
  const std::size_t started_count = unreported_transfers_[std::to_underlying(direction)].size();
  if (!socket || started_count == 0) return started_count;
  const std::size_t pending_count = direction == Direction::send
                                        ? socket->get_pending_send_count()
                                        : socket->get_pending_receive_count();
  return started_count - std::min(started_count, pending_count);  // Discarded sends stay pending.
}

bool TransportSocket::has_completed_transfer() const {
  return get_completed_count(Direction::send) > 0 || get_completed_count(Direction::receive) > 0;
}

void TransportSocket::report_completed_transfers(FunctionRef<void(const Transfer&)> on_done) {
  for (const Direction direction : {Direction::send, Direction::receive}) {
    std::vector<Transfer>& transfers = unreported_transfers_[std::to_underlying(direction)];
    const auto end = transfers.begin() + get_completed_count(direction);
    std::for_each(transfers.begin(), end, on_done);
    transfers.erase(transfers.begin(), end);
  }
}

void TransportSocket::discard_sends(FunctionRef<void(const Transfer&)> on_done) {
  std::vector<Transfer>& sends = unreported_transfers_[std::to_underlying(Direction::send)];
  std::ranges::for_each(sends, on_done);
  sends.clear();
}

bool advance_connections(EventLoop& loop, std::span<const TransportSocket> connections,
                         Timeout timeout) {
  for (const TransportSocket& connection : connections) {
    if (connection.socket) connection.socket->flush();
  }
  return std::ranges::any_of(connections, &TransportSocket::has_completed_transfer) ||
         loop.process_events(timeout);
}

}  // namespace gradshard::detail
