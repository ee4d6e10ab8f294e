// Clusters over sockets: how they form, and how they fail.

#include <gradshard/mpi.h>

#include <chrono>
#include <latch>
#include <numeric>

#include "comm/tcp/socket.h"
#include "comm/tcp/tokens.h"
#include "comm/transport.h"
#include "tests/support/cluster_fixture.h"
#include "tests/support/thread_rendezvous.h"

namespace gradshard::detail {
namespace {

using namespace std::chrono_literals;

/// Returns the weight after each worker has pushed 1.
float train_one_row(Cluster& cluster, Device device = Device::cpu()) {
  const Table table = cluster.table({.name = "items",
                                     .rows = 1,
                                     .dim = 1,
                                     .optimizer = Sgd{.lr = 1},
                                     .init = Zeros{},
                                     .device = device});
  cluster.step(table.lookup(Ids{0}), Floats{1});
  return to_floats(table.lookup(Ids{0}).values()).front();
}

/// The address in a rank's record of the rendezvous, if this is the record that has one.
std::optional<Address> find_listen_address(const std::string& record) {
  const std::size_t offset = record.find("127.0.0.1:");
  if (offset == std::string::npos) return std::nullopt;
  return Address::parse(std::string_view(record).substr(offset, record.find('\0') - offset));
}

TEST(Rendezvous, ListenerClosesClientsWithoutSecretAndThenStopsListening) {
  run_with_rendezvous(2, [](const Rendezvous& rendezvous) {
    if (rendezvous.rank == 0) {
      Cluster cluster = Cluster::from_rendezvous(rendezvous);
      EXPECT_EQ(train_one_row(cluster), -2);
      return;
    }
    EventLoop loop;
    const auto wait_for_error = [&](const Socket& socket) {
      return poll_until(
          [&] {
            loop.process_events(10ms);
            return socket.get_error_message().empty() ? PollResult::idle : PollResult::done;
          },
          60s);
    };
    std::optional<Address> address;
    std::unique_ptr<Socket> silent_client;
    Rendezvous intercepted = rendezvous;
    intercepted.all_gather = [&](const std::string& bytes) {
      std::vector<std::string> records = rendezvous.all_gather(bytes);
      address = find_listen_address(records.front());
      if (!address) return records;
      silent_client = Socket::connect_without_tls(loop, *address);
      // Rank 1's first handshake, but for its secret.
      const Tensor handshake = Tensor::zeros({kSecretLength / 4 + 1}, DType::int32);
      handshake.mutable_data<std::int32_t>()[kSecretLength / 4] = kChannelCount;
      const auto client = Socket::connect_without_tls(loop, *address);
      client->send(handshake);
      EXPECT_TRUE(wait_for_error(*client));
      EXPECT_TRUE(client->is_open());
      return records;
    };
    Cluster cluster = Cluster::from_rendezvous(intercepted);
    EXPECT_EQ(train_one_row(cluster), -2);
    ASSERT_TRUE(address.has_value());
    EXPECT_TRUE(wait_for_error(*silent_client));
    const auto late_client = Socket::connect_without_tls(loop, *address);
    EXPECT_TRUE(wait_for_error(*late_client));
    EXPECT_FALSE(late_client->is_open());
  });
}

TEST(Rendezvous, FactoryTimesOutAndNamesRankThatNeverConnects) {
  run_with_rendezvous(2, [](const Rendezvous& rendezvous) {
    Rendezvous failing = rendezvous;
    failing.all_gather = [&](const std::string& bytes) {
      std::vector<std::string> records = rendezvous.all_gather(bytes);
      if (rendezvous.rank == 1 && find_listen_address(bytes)) throw PeerError("rank 1 stops");
      return records;
    };
    EXPECT_THAT(
        get_error_message<PeerError>([&] { Cluster::from_rendezvous(failing, {.timeout = 50ms}); }),
        HasSubstr(rendezvous.rank == 0 ? "0.05 s for a connection with rank 1" : "rank 1 stops"));
  });
}

TEST(Rendezvous, FactoryRejectsInvalidRendezvous) {
  const auto get_error = [](const Rendezvous& rendezvous) {
    return get_error_message([&] { Cluster::from_rendezvous(rendezvous); });
  };
  EXPECT_THAT(get_error({.rank = 2, .size = 2}), HasSubstr("rank must be from 0 to 1, got 2"));
  EXPECT_THAT(get_error({.size = 0}), HasSubstr("ranks, got 0"));
  EXPECT_THAT(get_error({.size = 2}), HasSubstr("all_gather must be set"));
  const auto return_local_record = [](const std::string& bytes) { return std::vector{bytes}; };
  EXPECT_THAT(get_error({.size = 2, .all_gather = return_local_record}),
              HasSubstr("each of 2 ranks"));
}

TEST(Rendezvous, FactoryThrowsOnAllRanksWhenOptionsDiffer) {
  run_with_rendezvous(3, [](const Rendezvous& rendezvous) {
    EXPECT_THROW(Cluster::from_rendezvous(rendezvous, {.servers = rendezvous.rank / 2}),
                 MismatchError);
  });
}

TEST(Rendezvous, CallThrowsAtOnceWhenPeerClosesItsSockets) {
  for (const Consistency consistency : {Consistency::sync, Consistency::async}) {
    run_on_sockets(2, {.servers = 1, .timeout = 24h, .consistency = consistency},
                   [](Cluster& cluster) {
                     if (!cluster.is_worker()) return;
                     EXPECT_THAT(get_error_message<PeerError>([&] { cluster.step(); }),
                                 HasSubstr("rank 0 lost its connection to rank 1 at 127.0.0.1:"));
                   });
  }
}

TEST(Rendezvous, CallTimesOutAndNamesUnresponsivePeer) {
  std::latch has_failed(1);
  run_on_sockets(2, {.timeout = 1s}, [&](Cluster& cluster) {
    if (cluster.rank() == 1) return has_failed.wait();
    EXPECT_THAT(get_error_message<PeerError>([&] { cluster.step(); }),
                HasSubstr("waited 1 s for worker rank 1"));
    has_failed.count_down();
  });
}

TEST(Rendezvous, RowsLargerThanSocketBuffersArriveInBothDirections) {
  constexpr std::int64_t kRowCount = 4096;
  constexpr std::int64_t kDim = 1024;
  run_on_sockets(2, {}, [](Cluster& cluster) {
    const Table table = cluster.table({.name = "items",
                                       .rows = kRowCount,
                                       .dim = kDim,
                                       .optimizer = Sgd{.lr = 1},
                                       .init = Zeros{}});
    Ids ids(kRowCount);
    std::ranges::iota(ids, 0);
    Floats values(kRowCount * kDim);
    for (float next = 0; float& value : values) value = ++next;
    cluster.step(table.lookup(ids), values, {.reduction = Reduction::mean});
    for (float& value : values) value = -value;
    EXPECT_TRUE(to_floats(table.lookup(ids).values()) == values);
  });
}

// MPI is only the rendezvous here. NCCL needs a process for each rank.
using ClusterNcclOverSockets = DeviceTest;
INSTANTIATE_ON_TRANSPORTS(ClusterNcclOverSockets, kGpuOnly, mpi);

TEST_P(ClusterNcclOverSockets, StepSumsAllWorkers) {
  Rendezvous rendezvous;
  MPI_Comm_rank(MPI_COMM_WORLD, &rendezvous.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &rendezvous.size);
  rendezvous.all_gather = [&](const std::string& bytes) {
    std::vector records(rendezvous.size, bytes);
    for (int root = 0; root < rendezvous.size; ++root)
      MPI_Bcast(records[root].data(), std::ssize(bytes), MPI_BYTE, root, MPI_COMM_WORLD);
    return records;
  };
  Cluster cluster = Cluster::from_rendezvous(
      rendezvous, {.gpu_transport = GpuTransport::nccl, .overlap_steps = true});
  EXPECT_EQ(train_one_row(cluster, get_device()), -rendezvous.size);
  EXPECT_EQ(cluster.gpu_transport(), GpuTransport::nccl);
  EXPECT_FALSE(cluster.overlaps_steps());
}

}  // namespace
}  // namespace gradshard::detail
