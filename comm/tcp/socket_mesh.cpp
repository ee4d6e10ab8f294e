#include "comm/tcp/socket_mesh.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "comm/tcp/local_address.h"
#include "comm/tcp/tokens.h"
#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

/// The first bytes on a connection, from the rank with the higher index.
struct MeshHandshake {
  std::array<char, kSecretLength> secret{};
  std::int32_t connection_index = 0;  ///< At the listener.
};

/// Collective. Returns each rank's result of `get_text`. If that throws on any rank, all throw.
std::vector<std::string> all_gather_text(const Rendezvous& rendezvous,
                                         FunctionRef<std::string()> get_text) {
  constexpr std::size_t kRecordBytes = 512;
  constexpr char kResultTag = '+';
  constexpr char kErrorTag = '-';
  std::string record;
  try {
    record = kResultTag + get_text();
  } catch (const Error& error) {
    record = kErrorTag + std::string(error.what());
  }
  record.resize(kRecordBytes);
  std::vector<std::string> records = rendezvous.all_gather(record);
  const auto has_record_size = [](const std::string& bytes) {
    return bytes.size() == kRecordBytes;
  };
  if (std::ssize(records) != rendezvous.size || records[rendezvous.rank] != record ||
      !std::ranges::all_of(records, has_record_size)) {
    throw_error(
        "Rendezvous::all_gather must return the {} bytes of each of {} ranks in rank order, but "
        "returned {} other item(s)",
        kRecordBytes, rendezvous.size, records.size());
  }
  for (int rank = 0; std::string& text : records) {
    const bool is_error = text.front() != kResultTag;
    text = text.substr(1, text.find('\0', 1) - 1);
    if (is_error) throw_error<PeerError>("rank {} cannot listen for its peers: {}", rank, text);
    ++rank;
  }
  return records;
}

/// Collective. Returns the numeric address on which this rank listens, or else an empty string.
std::string choose_listen_host(const Rendezvous& rendezvous) {
  const auto namespace_ids = all_gather_text(rendezvous, [] { return get_network_namespace_id(); });
  const std::string& local_id = namespace_ids[rendezvous.rank];
  if (std::ranges::count(namespace_ids, local_id) == rendezvous.size) return "127.0.0.1";

  const auto hosts = all_gather_text(rendezvous, [&] {
    if (!rendezvous.interface_name.empty()) return get_interface_address(rendezvous.interface_name);
    const std::string& coordinator = rendezvous.coordinator_host;
    return find_source_address(coordinator.empty() ? get_host_name() : coordinator);
  });
  // On the coordinator's host its name often resolves to loopback. The route to a peer serves too.
  std::string host = hosts[rendezvous.rank];
  for (int rank = 0; rank < rendezvous.size && host.empty(); ++rank) {
    if (namespace_ids[rank] != local_id && !hosts[rank].empty())
      host = find_source_address(hosts[rank]);
  }
  return host;
}

class MeshBuilder {
 public:
  MeshBuilder(EventLoop& loop, const Rendezvous& rendezvous)
      : loop_(loop),
        rank_(rendezvous.rank),
        connections_(static_cast<std::size_t>(rendezvous.size) * kChannelCount) {
    const std::string host = choose_listen_host(rendezvous);
    const auto entries = all_gather_text(rendezvous, [&] {
      if (host.empty()) {
        throw_error(
            "the job has several hosts, but {} has no known address that they can reach; set "
            "GLOO_SOCKET_IFNAME (in C++, Rendezvous::interface_name)",
            get_host_name());
      }
      listener_.emplace(loop, Address{host}, [this](std::unique_ptr<Socket> socket) {
        receive_handshake(std::move(socket));
      });
      return generate_secret() + listener_->get_address().to_string();
    });
    secret_ = entries.front().substr(0, kSecretLength);
    for (int peer = 0; peer < rank_; ++peer)
      connect_to_rank(peer, Address::parse(std::string_view(entries[peer]).substr(kSecretLength)));
  }

  /// Returns the peers that are not connected yet. Throws if connecting to one has failed.
  std::vector<int> poll_missing_peers() {
    loop_.process_events(kEventTimeout);
    std::erase_if(unverified_, [this](UnverifiedSocket& next) { return verify_handshake(next); });
    std::vector<int> peers;
    for (int index = 0; index < std::ssize(connections_); ++index) {
      const int peer = index / kChannelCount;
      const Socket* socket = connections_[index].socket.get();
      if (peer == rank_ || (socket != nullptr && !socket->is_sending())) continue;
      if (socket != nullptr && !socket->get_error_message().empty()) {
        throw_error<PeerError>("rank {} cannot connect to rank {} at {}: {}", rank_, peer,
                               socket->get_peer_address(), socket->get_error_message());
      }
      if (peers.empty() || peers.back() != peer) peers.push_back(peer);
    }
    return peers;
  }

  Address get_listen_address() const { return listener_->get_address(); }
  std::vector<TransportSocket> release_connections() { return std::move(connections_); }

 private:
  struct UnverifiedSocket {
    std::unique_ptr<Socket> socket;
    Tensor handshake = Tensor::zeros({sizeof(MeshHandshake)}, DType::byte);
  };

  void connect_to_rank(int peer, const Address& address) {
    for (int channel_index = 0; channel_index < kChannelCount; ++channel_index) {
      const auto channel = static_cast<Channel>(channel_index);
      MeshHandshake handshake{.connection_index = get_connection_index(rank_, channel)};
      secret_.copy(handshake.secret.data(), kSecretLength);
      const Tensor bytes = Tensor::empty({sizeof handshake}, DType::byte);
      std::memcpy(bytes.mutable_raw(), &handshake, sizeof handshake);
      auto& socket = connections_[get_connection_index(peer, channel)].socket;
      socket = Socket::connect_without_tls(loop_, address);
      socket->send(bytes);
      socket->flush();
    }
  }

  // The oldest socket is closed, so that silent clients cannot exhaust the file descriptors.
  void receive_handshake(std::unique_ptr<Socket> socket) {
    constexpr std::size_t kMaxForeignSocketCount = 64;
    if (unverified_.size() >= connections_.size() + kMaxForeignSocketCount) {
      verify_handshake(unverified_.front());
      unverified_.erase(unverified_.begin());
    }
    const UnverifiedSocket& added = unverified_.emplace_back(std::move(socket));
    added.socket->receive(added.handshake);
  }

  /// Returns false if the handshake may still arrive. Only a verified socket becomes a connection.
  bool verify_handshake(UnverifiedSocket& unverified) {
    if (unverified.socket->is_receiving()) return !unverified.socket->get_error_message().empty();
    const auto& handshake = *static_cast<const MeshHandshake*>(unverified.handshake.raw());
    if (!is_equal_in_constant_time({handshake.secret.data(), kSecretLength}, secret_)) return true;
    const int index = handshake.connection_index;
    if (index / kChannelCount > rank_ && index < std::ssize(connections_) &&
        !connections_[index].socket)
      connections_[index].socket = std::move(unverified.socket);
    return true;
  }

  EventLoop& loop_;
  int rank_;
  std::string secret_;
  std::vector<TransportSocket> connections_;
  std::vector<UnverifiedSocket> unverified_;
  std::optional<Listener> listener_;
};

}  // namespace

std::vector<TransportSocket> connect_mesh(EventLoop& loop, const Rendezvous& rendezvous,
                                          Timeout timeout,
                                          const std::function<bool()>& is_interrupted) {
  if (rendezvous.size == 1) return std::vector<TransportSocket>(kChannelCount);
  MeshBuilder builder(loop, rendezvous);
  std::vector<int> missing_peers;
  const auto poll_peers = [&] {
    missing_peers = builder.poll_missing_peers();
    if (missing_peers.empty()) return PollResult::done;
    if (is_interrupted && is_interrupted()) throw PeerError(kInterruptedMessage);
    return PollResult::progressed;
  };
  if (poll_until(poll_peers, timeout)) return builder.release_connections();
  throw_error<PeerError>("rank {} at {} waited {} s for a connection with rank {}", rendezvous.rank,
                         builder.get_listen_address().to_string(), get_seconds(timeout),
                         fmt::join(missing_peers, ", "));
}

}  // namespace gradshard::detail
