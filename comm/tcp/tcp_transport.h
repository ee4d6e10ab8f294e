#pragma once

#include <memory>
#include <vector>

#include "comm/tcp/transport_socket.h"

namespace gradshard::detail {

/// A client's connections to the servers of a service, whose ranks start at `client_count`. It
/// ignores channels. The caller must close and reopen a connection that fails.
class TcpTransport final : public Transport {
 public:
  TcpTransport(int rank, int client_count, const std::vector<Address>& servers, Path ca_file);

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return client_count_ + static_cast<int>(servers_.size()); }
  void start_transfer(Transfer transfer) override;
  void poll(FunctionRef<void(const Transfer&)> on_done) override;
  bool wait_for_event() override;

  const Address& get_address(int peer) const { return addresses_[peer - client_count_]; }
  /// Returns null while the connection is closed.
  const Socket* get_socket(int peer) const { return servers_[peer - client_count_].socket.get(); }
  void open_connection(int peer);
  /// The next poll reports the pending transfers as done.
  void close_connection(int peer);

 private:
  EventLoop loop_;
  int rank_;
  int client_count_;
  std::vector<Address> addresses_;
  std::vector<TransportSocket> servers_;
  Path ca_file_;
};

}  // namespace gradshard::detail
