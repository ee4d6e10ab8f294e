#include "tests/simulation/environment/network.h"

#include <algorithm>

namespace gradshard::simulation {
namespace {

using namespace std::chrono_literals;

constexpr Duration kMaxSegmentDelay = 100ms;
constexpr Duration kMaxResetDetectionDelay = 200ms;

void end_stream(Endpoint& endpoint) {
  endpoint.has_end_of_stream = true;
  endpoint.owner->notify();
}

}  // namespace

Network::Network(Scheduler& scheduler, Random& random, Trace& trace)
    : scheduler_(scheduler),
      random_(random),
      trace_(trace),
      max_latency_(random.draw_from<Duration>({50us, 500us, 3ms})),
      delay_probability_(random.draw_from({0.0, 0.01, 0.05})),
      split_probability_(random.draw_from({0.0, 0.1, 0.4})) {}

void Network::listen(int port) { listen_queues_[port] = {scheduler_.get_current_process()}; }

void Network::stop_listening(int port) {
  while (Endpoint* endpoint = accept(port)) close(*endpoint);
  listen_queues_.erase(port);
}

Endpoint* Network::accept(int port) {
  std::deque<Endpoint*>& pending_endpoints = listen_queues_.at(port).pending_endpoints;
  if (pending_endpoints.empty()) return nullptr;
  Endpoint* endpoint = pending_endpoints.front();
  pending_endpoints.pop_front();
  return endpoint;
}

Endpoint& Network::connect(int port) {
  Endpoint& client = endpoints_.emplace_back(scheduler_.get_current_process(),
                                             static_cast<int>(endpoints_.size()));
  trace_.record(Event::connect, "#{} to port {}", client.connection_id, port);
  scheduler_.schedule(draw_latency(), [this, &client, port] { complete_handshake(client, port); });
  return client;
}

void Network::complete_handshake(Endpoint& client, int port) {
  if (client.is_closed) return;
  const auto queue = listen_queues_.find(port);
  if (queue == listen_queues_.end()) {
    trace_.record(Event::connection_refused, "#{}", client.connection_id);
    return end_stream(client);
  }
  Endpoint& server = endpoints_.emplace_back(queue->second.owner, client.connection_id, &client);
  client.peer = &server;
  server.is_connected = true;
  queue->second.pending_endpoints.push_back(&server);
  server.owner->notify();
  transmit(server, [](Endpoint& receiver) { receiver.is_connected = true; });
}

void Network::send(Endpoint& endpoint, std::string_view bytes) {
  if (endpoint.owner->is_killed()) return;
  trace_.record(Event::send, "#{} to {}: {} bytes", endpoint.connection_id,
                endpoint.peer->owner->get_name(), bytes.size());
  while (!bytes.empty()) {
    std::size_t size = bytes.size();
    if (size > 1 && random_.draw_bool(split_probability_)) {
      size = 1 + random_.draw_index(size - 1);
      trace_.record(Event::split_send, "after {} bytes", size);
    }
    transmit(endpoint, [segment = std::string(bytes.substr(0, size))](Endpoint& receiver) {
      receiver.receive_buffer += segment;
    });
    bytes.remove_prefix(size);
  }
}

void Network::close(Endpoint& endpoint) {
  endpoint.is_closed = true;
  if (endpoint.peer != nullptr) transmit(endpoint, end_stream);
}

Duration Network::draw_latency() {
  if (!random_.draw_bool(delay_probability_)) return random_.draw_duration(max_latency_);
  const Duration delay = random_.draw_duration(kMaxSegmentDelay);
  trace_.record(Event::delayed_segment, "by {} us", delay.count());
  return delay;
}

void Network::transmit(Endpoint& sender, std::function<void(Endpoint&)> deliver) {
  const Duration time = scheduler_.get_time();
  sender.last_arrival_time = std::max(sender.last_arrival_time, time + draw_latency());
  scheduler_.schedule(sender.last_arrival_time - time,
                      [&receiver = *sender.peer, deliver = std::move(deliver)] {
                        if (receiver.is_reset || receiver.is_closed) return;
                        deliver(receiver);
                        receiver.owner->notify();
                      });
}

std::vector<Endpoint*> Network::find_open_endpoints(const Process& process) {
  std::vector<Endpoint*> open_endpoints;
  for (Endpoint& endpoint : endpoints_) {
    const bool is_open = endpoint.peer != nullptr && !endpoint.is_closed && !endpoint.is_reset;
    if (is_open && endpoint.owner == &process) open_endpoints.push_back(&endpoint);
  }
  return open_endpoints;
}

void Network::reset_random_connection(const Process& process) {
  const std::vector<Endpoint*> endpoints = find_open_endpoints(process);
  if (!endpoints.empty()) reset_connection(*endpoints[random_.draw_index(endpoints.size())]);
}

void Network::reset_all_connections(const Process& process) {
  for (Endpoint* endpoint : find_open_endpoints(process)) reset_connection(*endpoint);
}

void Network::reset_connection(Endpoint& endpoint) {
  trace_.record(Event::connection_reset, "#{}", endpoint.connection_id);
  for (Endpoint* end : {&endpoint, endpoint.peer}) {
    end->is_reset = true;
    scheduler_.schedule(random_.draw_duration(kMaxResetDetectionDelay),
                        [end] { end_stream(*end); });
  }
}

}  // namespace gradshard::simulation
