#include "comm/tcp/tcp_transport.h"

namespace gradshard::detail {

TcpTransport::TcpTransport(int rank, int client_count, const std::vector<Address>& servers,
                           Path ca_file)
    : rank_(rank),
      client_count_(client_count),
      addresses_(servers),
      servers_(servers.size()),
      ca_file_(std::move(ca_file)) {}

void TcpTransport::open_connection(int peer) {
  servers_[peer - client_count_].socket = Socket::connect(loop_, get_address(peer), ca_file_);
}

void TcpTransport::close_connection(int peer) { servers_[peer - client_count_].socket.reset(); }

void TcpTransport::start_transfer(Transfer transfer) {
  TransportSocket& server = servers_[transfer.peer - client_count_];
  server.start_transfer(std::move(transfer));
}

void TcpTransport::poll(FunctionRef<void(const Transfer&)> on_done) {
  advance_connections(loop_, servers_, Timeout::zero());
  for (TransportSocket& server : servers_) server.report_completed_transfers(on_done);
}

bool TcpTransport::wait_for_event() {
  advance_connections(loop_, servers_, kEventTimeout);
  return true;
}

}  // namespace gradshard::detail
