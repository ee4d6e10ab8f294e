// The fields of protocol and log version 2, and what other versions get.

#include <filesystem>
#include <numeric>

#include "server/protocol/handshake.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using namespace detail;

using ServiceProtocol = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceProtocol, kCpuOnly);

/// The bytes with which version 1 rejects a handshake.
std::string encode_version_1_rejection(const std::string& message) {
  std::string header(56, '\0');
  header.replace(0, 9, "gradshrd\5");
  header[20] = static_cast<char>(message.size());
  return header + message;
}

TEST_P(ServiceProtocol, Version1ClientGetsARejectionInItsOwnFormat) {
  start_shards(1, "--in-memory");
  RawClient client(shards[0].get_address(), Access::none);
  client.send_bytes(encode_bytes(client.get_context(), {"gradshard\0\r\n\1\0\0\0", 16}));
  const std::string expected = encode_version_1_rejection(
      "protocol version mismatch: the client has version 1, and the service version 2; upgrade the "
      "older of the two");
  const Tensor received = allocate_records<char>(client.get_context(), std::ssize(expected));
  client.receive_bytes(received);
  EXPECT_EQ(get_bytes(received), expected);
}

TEST_P(ServiceProtocol, ConnectReportsTheRejectionOfAVersion1Shard) {
  const std::string message = "the client speaks protocol version 2, and the service version 1";
  Workspace workspace(1);
  EventLoop loop;
  std::unique_ptr<Socket> accepted;
  const Listener listener(loop, {"127.0.0.1", 0}, {}, [&](std::unique_ptr<Socket> socket) {
    accepted = std::move(socket);
    accepted->send(encode_bytes(workspace.context(), encode_version_1_rejection(message)));
    accepted->flush();
  });
  auto error = std::async(std::launch::async, [address = listener.get_address().to_string()] {
    return get_error_message([&] { Cluster::connect({address}, {.token = "a", .timeout = 30s}); });
  });
  while (error.wait_for(0s) != std::future_status::ready) loop.process_events(1ms);
  EXPECT_THAT(error.get(), HasSubstr(message));
}

TEST_P(ServiceProtocol, ReservedOperationsAndFlagsAreRejected) {
  start_shards(1, "--in-memory");
  const auto send_header = [&](RequestHeader header) {
    return RawClient(shards[0].get_address()).send_request({header}).payload;
  };
  // NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange)
  EXPECT_THAT(send_header({static_cast<Operation>(255)}),
              HasSubstr("operation 255 is not supported"));
  EXPECT_THAT(send_header({.operation = Operation::pull, .flags = {.reserved = 1}}),
              HasSubstr("a flag that this shard does not support"));
}

TEST_P(ServiceProtocol, GradientScaleMultipliesAStepAndIsLogged) {
  start_shards(1);
  Cluster reader = connect_to_service({.read_only = true});
  connect_to_service({.job = "a"}).table(make_sgd_table_options(2));
  RawClient client(shards[0].get_address());
  client.join_as_worker(0);
  Request step = make_row_request(Operation::step, {1}, {-6}, 1);
  step.header.flags.is_auto_commit = true;
  step.header.gradient_scale = NAN;
  EXPECT_THAT(client.send_request(step).payload, HasSubstr("gradient_scale must be finite"));
  step.header.gradient_scale = 0.5;
  EXPECT_TRUE(client.send_request(step).is_ok());
  shards[0].restart();
  EXPECT_EQ(read_all_rows(reader.find_table("items")), (Floats{0, 3}));
}

TEST_P(ServiceProtocol, RepliesHaveTheStepOfAServedCheckpoint) {
  {
    Cluster cluster = Cluster::local();
    const Table table = cluster.table(make_sgd_table_options(1));
    for (int step = 0; step < 3; ++step) add_to_row(cluster, table, 0, 1);
    cluster.save(get_path("c"));
  }
  const ShardThread replica({.checkpoint = get_path("c")});
  const ShardThread trained;
  for (const auto& [shard, expected_step] : {std::pair(&replica, 3), std::pair(&trained, -1)}) {
    RawClient client(shard->get_address());
    client.request_status();
    EXPECT_EQ(client.get_last_reply_header().checkpoint_step, expected_step);
  }
}

class LogVersions : public testing::Test {
 protected:
  std::uint32_t read_log_version() const {
    return WriteAheadLog(directory / "data/log").get_version();
  }
  void recover_shard(int shard_index) {
    DurableShard(workspace.context(),
                 {.engine = {shard_index, 2}, .data_directory = directory / "data"});
  }

  TemporaryDirectory directory;
  Workspace workspace{1};
};

TEST_F(LogVersions, Version1IsMigratedOnlyIfRecoverySucceeds) {
  std::filesystem::copy(GRADSHARD_FIXTURES "/service-v1-two-shards/shard-1", directory / "data",
                        std::filesystem::copy_options::recursive);
  EXPECT_THAT(get_error_message<FileError>([&] { recover_shard(0); }), HasSubstr("shard 1/2"));
  EXPECT_EQ(read_log_version(), 1);
  recover_shard(1);
  EXPECT_EQ(read_log_version(), 2);
}

TEST_F(LogVersions, RecoveryRejectsAnUnknownRequiredFeature) {
  DataDirectory(directory / "data")
      .rotate_log({.state = {.shard_count = 2}, .snapshot = "", .required_features = {"segments"}},
                  [](WriteAheadLog::AppendRecord) {});
  EXPECT_THAT(get_error_message<FileError>([&] { recover_shard(0); }),
              HasSubstr("requires the feature \"segments\" of a later release"));
}

using ServiceMemoryBudget = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceMemoryBudget, kCpuOnly);

TEST_P(ServiceMemoryBudget, LoadIsChargedOnlyForTheLoadedKeys) {
  start_shards(1, "--table-memory 3600");  // For 100 keys.
  Cluster cluster = connect_to_service();
  const Table first = cluster.table({.name = "a", .dim = 1, .hashed = Hashed{}});
  const Table second = cluster.table({.name = "b", .dim = 1, .hashed = Hashed{}});
  const auto assign_keys = [](const Table& table, int key_count) {
    Ids keys(key_count);
    std::ranges::iota(keys, 0);
    table.assign(keys, Floats(key_count, 1));
  };
  cluster.save("empty");
  assign_keys(first, 60);
  cluster.save("first");
  cluster.load("empty");
  assign_keys(second, 80);
  cluster.load("first");
  EXPECT_EQ(read_rows(first, {59}), Floats{1});
  EXPECT_THROW(assign_keys(second, 41), OutOfMemory);
  assign_keys(second, 40);
}

TEST_P(ServiceMemoryBudget, DefaultLimitsNewTablesButNotStoredOnes) {
  start_shards(1);
  connect_to_service().table(make_sgd_table_options(1'000'000));
  shards[0].restart("env GRADSHARD_MEMORY_BUDGET=4000000 ");
  Cluster cluster = connect_to_service();
  EXPECT_EQ(read_rows(cluster.find_table("items"), {999'999}), Floats{0});
  EXPECT_THAT(
      get_error_message<OutOfMemory>([&] { cluster.table(make_sgd_table_options(1, 1, "b")); }),
      HasSubstr("0 of --table-memory=3000000 are available"));
}

}  // namespace
}  // namespace gradshard
