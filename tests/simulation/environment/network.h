#pragma once

#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/simulation/environment/trace.h"

namespace gradshard::simulation {

/// One end of a TCP connection, as the kernel keeps it. Its owner is notified of each change.
struct Endpoint {
  Process* owner = nullptr;
  int connection_id = 0;
  Endpoint* peer = nullptr;
  std::string receive_buffer = {};
  Duration last_arrival_time{0};  ///< Of the segments that this end has sent.
  bool is_connected = false;
  bool is_closed = false;          ///< By its owner.
  bool is_reset = false;           ///< The owner may not know yet.
  bool has_end_of_stream = false;  ///< Nothing follows `receive_buffer`.
};

/// TCP between simulated processes: ordered bytes, in segments of any size and latency.
class Network {
 public:
  Network(Scheduler& scheduler, Random& random, Trace& trace);

  // System calls of the current process.

  void listen(int port);
  void stop_listening(int port);
  /// Null if no connection is pending.
  Endpoint* accept(int port);
  Endpoint& connect(int port);
  void send(Endpoint& endpoint, std::string_view bytes);
  void close(Endpoint& endpoint);

  // Faults. Segments in flight are lost, and each end detects the reset after its own delay.

  void reset_random_connection(const Process& process);
  void reset_all_connections(const Process& process);

 private:
  struct ListenQueue {
    Process* owner = nullptr;
    std::deque<Endpoint*> pending_endpoints = {};
  };

  Duration draw_latency();
  void complete_handshake(Endpoint& client, int port);
  /// Calls `deliver` on the peer, after all that `sender` has transmitted before.
  void transmit(Endpoint& sender, std::function<void(Endpoint&)> deliver);
  std::vector<Endpoint*> find_open_endpoints(const Process& process);
  void reset_connection(Endpoint& endpoint);

  Scheduler& scheduler_;
  Random& random_;
  Trace& trace_;
  Duration max_latency_;
  double delay_probability_;
  double split_probability_;
  std::deque<Endpoint> endpoints_;
  std::map<int, ListenQueue> listen_queues_;  // By port.
};

}  // namespace gradshard::simulation
