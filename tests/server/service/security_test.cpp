// Tokens, TLS, and clients that violate the protocol or exceed limits.

#include <filesystem>
#include <numeric>
#include <thread>

#include "server/protocol/handshake.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

namespace fs = std::filesystem;
using namespace detail;

using ServiceAccess = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceAccess, kCpuOnly);

TEST_P(ServiceAccess, ConnectRequiresTokenWithOwnerOnlyPermissions) {
  start_shards(1);
  const Path config_directory = get_xdg_directory("XDG_CONFIG_HOME", "");
  for (const char* name : {"token", "read-only-token"})
    EXPECT_EQ(fs::status(config_directory / name).permissions(),
              fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(fs::status(shards[0].get_data_directory()).permissions(), fs::perms::owner_all);

  const std::string token = find_token(Access::write);
  for (const std::string& invalid_token :
       {std::string("guess"), token.substr(0, 63), token + "0"}) {
    EXPECT_THAT(get_error_message([&] { connect_to_service({.token = invalid_token}); }),
                HasSubstr("token is not this service's"));
  }
  EXPECT_FALSE(RawClient(shards[0].get_address(), Access::none).send_handshake("").is_ok());

  fs::rename(config_directory / "token", get_path("token"));
  EXPECT_THAT(get_error_message([&] { connect_to_service(); }),
              HasSubstr((config_directory / "token").string()));
  {
    const ScopedEnvironmentVariable variable("GRADSHARD_TOKEN", token.c_str());
    connect_to_service();
  }
  write_file(config_directory / "token", "\xef\xbb\xbf" + token + " \r\n");
  connect_to_service();
  fs::rename(get_path("token"), config_directory / "token");
}

TEST_P(ServiceAccess, ReadOnlyTokenCannotModifyTables) {
  start_shards(2);
  Cluster reader = connect_to_service({.read_only = true});
  EXPECT_THAT(get_error_message([&] { reader.table(make_sgd_table_options(2)); }),
              HasSubstr("read-only"));
  Cluster writer = connect_to_service();
  add_to_row(writer, writer.table(make_sgd_table_options(2)), 1, 5);
  const Table table = reader.table(make_sgd_table_options(2));
  for (const auto& call : std::vector<std::function<void()>>{
           [&] { table.push(make_selected_rows({0}, {1}, 2)); }, [&] { reader.step(); },
           [&] { reader.save("c"); }, [&] { table.assign_all(Floats{1, 2}); },
           [&] { reader.load("c"); }, [&] { reader.barrier(); }}) {
    EXPECT_THAT(get_error_message(call), HasSubstr("read-only"));
  }
  EXPECT_THAT(
      get_error_message<Error>([&] { connect_to_service({.token = find_token(Access::read)}); }),
      HasSubstr("read-only"));
  for (int operation_code = 0; operation_code < kOperationCount; ++operation_code) {
    const auto operation = static_cast<Operation>(operation_code);
    const Reply reply =
        RawClient(shards[0].get_address(), Access::read).send_request({{operation}});
    EXPECT_EQ(reply.is_ok(), operation == Operation::pull || operation == Operation::get_status)
        << operation_code;
  }
  EXPECT_EQ(read_all_rows(table), (Floats{0, 5}));
}

TEST_P(ServiceAccess, ServeRequiresTlsOnNonLoopbackAddress) {
  for (const char* address : {"0.0.0.0:0", "[::]:0"}) {
    const CommandResult result =
        run_command(get_program_path("gradshard") + " serve --in-memory --listen " + address);
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.output, HasSubstr("needs TLS"));
  }
}

TEST_P(ServiceAccess, ServeRejectsTlsKeyThatIsMismatchedOrEncrypted) {
  create_self_signed_certificate(get_path("valid"));
  create_self_signed_certificate(get_path("other"));
  ASSERT_EQ(
      run_command("openssl genpkey -algorithm ed25519 -out " + get_path("algorithm.key")).status,
      0);
  ASSERT_EQ(run_command(fmt::format("openssl pkey -aes256 -passout pass:secret -in {} -out {}",
                                    get_path("valid.key"), get_path("encrypted.key")))
                .status,
            0);
  for (const char* key : {"other.key", "algorithm.key", "encrypted.key"}) {
    const CommandResult result = run_command(fmt::format(
        "timeout 60 {} serve --in-memory --listen 127.0.0.1:0 --tls-cert {} --tls-key {}",
        get_program_path("gradshard"), get_path("valid"), get_path(key)));
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.output,
                AllOf(HasSubstr(get_path(key)), testing::Not(HasSubstr("pass phrase"))));
  }
}

TEST_P(ServiceAccess, TlsVerifiesCertificateAndHostName) {
  const auto start_tls_shard = [&](const std::string& name) {
    start_shards(1, "--tls-cert " + get_path(name) + " --tls-key " + get_path(name) + ".key");
  };
  create_self_signed_certificate(get_path("valid"));
  create_self_signed_certificate(get_path("other"), "DNS:localhost");
  start_tls_shard("valid");
  {
    Cluster cluster = connect_to_service({.ca_file = get_path("valid")});
    const Table table = cluster.table(make_sgd_table_options(500'000));
    table.assign_all(Floats(500'000, 7));
    shards[0].restart();
    EXPECT_TRUE(read_all_rows(table) == Floats(500'000, 7));
  }
  EXPECT_THAT(get_error_message([&] { connect_to_service(); }), HasSubstr("the service uses TLS"));
  EXPECT_THAT(
      get_error_message<PeerError>([&] { connect_to_service({.ca_file = get_path("other")}); }),
      HasSubstr("self-signed"));
  EXPECT_THAT(
      get_error_message<FileError>([&] { connect_to_service({.ca_file = get_path("valid.key")}); }),
      HasSubstr("valid.key"));

  start_tls_shard("other");
  EXPECT_THAT(
      get_error_message<PeerError>([&] { connect_to_service({.ca_file = get_path("other")}); }),
      HasSubstr("mismatch"));
  Cluster::connect({"localhost" + shards[0].get_address().substr(9)},
                   {.ca_file = get_path("other")})
      .step();
  start_shards(1);
  EXPECT_THAT(
      get_error_message<PeerError>([&] { connect_to_service({.ca_file = get_path("valid")}); }),
      HasSubstr("TLS with shard 0"));
}

/// `TearDown` checks that the test did not affect a healthy client.
class ServiceFaultyClient : public ServiceTest {
 protected:
  void start_service(const std::string& options = "") {
    start_shards(2, "--in-memory " + options);
    healthy_client_.emplace(
        connect_to_service({.workers = 2, .job = "a", .consistency = Consistency::async}));
    healthy_client_->table(make_sgd_table_options(kRowCount));
  }

  void TearDown() override {
    const Table table = healthy_client_->find_table("items");
    add_to_row(*healthy_client_, table, 3, 1);
    EXPECT_EQ(read_rows(table, {0, 1, 2, 3}), (Floats{0, 0, 0, 1}));
  }

  std::string get_address() const { return shards[0].get_address(); }
  /// Returns the ids of the first `row_count` rows of shard 0.
  static Ids get_shard_0_ids(std::int64_t row_count) {
    Ids ids(row_count);
    for (std::int64_t slot = 0; slot < row_count; ++slot)
      ids[slot] = Placement(2).get_row_id(0, slot);
    return ids;
  }
  static void expect_closed(RawClient& client) {
    EXPECT_THAT(get_error_message<PeerError>([&] { client.receive_reply(); }),
                testing::Not(HasSubstr("no reply")));
  }

  static constexpr std::int64_t kRowCount = 20'000'000;
  std::optional<Cluster> healthy_client_;
};
INSTANTIATE_ON_DEVICES(ServiceFaultyClient, kCpuOnly);

TEST_P(ServiceFaultyClient, ServerRejectsInvalidIds) {
  start_service();
  RawClient client(get_address());
  client.join_as_worker(1);
  const std::int64_t local_id = get_shard_0_ids(1)[0];
  for (const auto& [ids, expected_message] : std::vector<std::pair<Ids, std::string>>{
           {{local_id, kRowCount}, "id 20000000 at position 1 is outside"},
           {{-1, local_id}, "id -1 at position 0 is outside"},
           {{local_id, local_id}, "not in ascending order"},
           {{1 - local_id, 5}, "belongs to shard 1"}}) {
    for (const Operation operation : {Operation::pull, Operation::assign, Operation::step}) {
      Request request =
          make_row_request(operation, ids, Floats(operation == Operation::pull ? 0 : 2, 9), 1);
      request.header.flags.is_auto_commit = true;
      EXPECT_THAT(client.send_request(request).payload,
                  AllOf(HasSubstr("table 'items'"), HasSubstr(expected_message)));
    }
  }
  EXPECT_THAT(client.send_request(make_row_request(Operation::step, {local_id}, {9}, 7)).payload,
              HasSubstr("expected transaction 1"));
  EXPECT_THAT(client.send_request(make_row_request(Operation::pull, {local_id}, {}, 0, 5)).payload,
              HasSubstr("no table with index 5"));
}

TEST_P(ServiceFaultyClient, ServerRejectsOversizedRequestBeforeAllocating) {
  start_service("--max-request 1MiB");
  const auto get_reply_text = [&](const RequestHeader& header, std::int32_t row_count = 0) {
    RawClient client(get_address());
    client.send_bytes(encode_record(client.get_context(), header));
    if (row_count != 0)
      client.send_bytes(encode_record(client.get_context(), TableRequestHeader{0, row_count, 1}));
    std::string text = client.receive_reply().payload;
    expect_closed(client);
    return text;
  };
  const RequestHeader step{.operation = Operation::step, .table_count = 1};
  EXPECT_THAT(get_reply_text(step, INT32_MAX - 1), HasSubstr("limit of 1048576"));
  EXPECT_THAT(get_reply_text(step, -1),
              HasSubstr("row_count must be from 0 to 2147483646, got -1"));
  EXPECT_THAT(get_reply_text({.operation = Operation::pull, .table_count = INT32_MAX}),
              HasSubstr("table_count must be from 0 to 65536"));
  EXPECT_THAT(get_reply_text({.operation = Operation::join, .payload_bytes = INT32_MAX}),
              HasSubstr("payload_bytes"));
  EXPECT_THAT(get_reply_text({.operation = Operation::join, .payload_bytes = 2 << 20}),
              HasSubstr("limit"));

  const Table table = healthy_client_->find_table("items");
  Ids many_ids(1'000'000);
  std::ranges::iota(many_ids, 0);
  EXPECT_THAT(get_error_message([&] { table.lookup(many_ids); }),
              HasSubstr("accepts at most 1048576"));
  table.push(make_selected_rows(many_ids, Floats(many_ids.size(), 1), kRowCount));
  EXPECT_THAT(get_error_message([&] { healthy_client_->step(); }),
              HasSubstr("accepts at most 1048576"));
  healthy_client_->discard_pushes();
  table.assign(many_ids, Floats(many_ids.size(), 0));
}

TEST_P(ServiceFaultyClient, PullAcceptsMaxTableCount) {
  start_service();
  RawClient client(get_address(), Access::read);
  Request pull = make_row_request(Operation::pull, get_shard_0_ids(1));
  pull.tables.resize(kMaxTableCount, pull.tables.front());
  ASSERT_TRUE(client.send_request(pull).is_ok());
  Floats found(kMaxTableCount, 1);
  client.receive_bytes(found);
  EXPECT_EQ(found.back(), 0);
}

TEST_P(ServiceFaultyClient, HandshakeRejectsOtherProtocolVersion) {
  start_service();
  RawClient client(get_address(), Access::none);
  client.send_bytes(encode_record(client.get_context(), HandshakeHeader{.version = 9}));
  EXPECT_THAT(client.receive_reply(true).payload,
              HasSubstr("version 9, and the service version 2"));
}

TEST_P(ServiceFaultyClient, ServerClosesStalledConnectionsButNotIdleOnes) {
  start_service("--stall-timeout 1");
  RawClient idle_client(get_address());
  RawClient unauthenticated_client(get_address(), Access::none);
  RawClient stalled_client(get_address());
  stalled_client.send_bytes(encode_record(
      stalled_client.get_context(), RequestHeader{.operation = Operation::pull, .table_count = 1}));
  RawClient non_reading_client(get_address(), Access::read);
  for (const Request pull = make_row_request(Operation::pull, get_shard_0_ids(kRowCount / 2));
       const Tensor& part : encode_request(non_reading_client.get_context(), pull)) {
    non_reading_client.send_bytes(part);
  }
  EXPECT_TRUE(non_reading_client.receive_reply().is_ok());
  expect_closed(unauthenticated_client);
  expect_closed(stalled_client);
  wait_until([&] { return idle_client.request_status().client_count == 2; });
}

TEST_P(ServiceFaultyClient, ResidentMemoryIsBoundedWhenClientNeverReads) {
  start_service();
  healthy_client_->table(make_sgd_table_options(100'000, 4096, "wide"));
  const auto read_resident_bytes = [&] {
    return read_process_status_bytes("VmRSS", std::to_string(shards[0].get_process().get_pid()));
  };
  const std::int64_t before = read_resident_bytes();
  RawClient non_reading_client(get_address(), Access::read);
  const Request pull =
      make_row_request(Operation::pull, get_shard_0_ids(50'000), {}, 0, 1);  // The reply is 800 MB.
  for (int i = 0; i < 100; ++i) {
    for (const Tensor& part : encode_request(non_reading_client.get_context(), pull))
      non_reading_client.send_bytes(part);
  }
  EXPECT_TRUE(non_reading_client.receive_reply().is_ok());
  std::this_thread::sleep_for(300ms);
  EXPECT_LT(read_resident_bytes() - before, 32 << 20);
}

TEST_P(ServiceFaultyClient, RequestWaitsForMemoryHeldAtSameAccessLevel) {
  start_service("--request-memory 32MiB");
  std::optional<RawClient> reserving_client(std::in_place, get_address(), Access::read);
  reserving_client->send_bytes(
      encode_record(reserving_client->get_context(),
                    RequestHeader{.operation = Operation::pull, .table_count = 1}));
  reserving_client->send_bytes(
      encode_record(reserving_client->get_context(), TableRequestHeader{0, 1'000'000}));
  Cluster reader = connect_to_service({.read_only = true});
  const Table table = reader.find_table("items");
  EXPECT_EQ(read_rows(table, {0}), Floats{0});
  EXPECT_EQ(read_rows(healthy_client_->find_table("items"), get_shard_0_ids(500'000)).size(),
            500'000);

  auto large_lookup =
      std::async(std::launch::async, [&] { return read_rows(table, get_shard_0_ids(500'000)); });
  EXPECT_EQ(large_lookup.wait_for(500ms), std::future_status::timeout);
  reserving_client.reset();
  EXPECT_EQ(large_lookup.get().size(), 500'000);
}

TEST_P(ServiceFaultyClient, ConnectionLimitAppliesPerAccessLevel) {
  start_service("--max-connections 3");
  std::deque<RawClient> clients;
  for (int i = 0; i < 3; ++i) clients.emplace_back(get_address(), Access::read);
  for (int i = 0; i < 20; ++i) clients.emplace_back(get_address(), Access::none);
  EXPECT_THAT(get_error_message([&] { connect_to_service({.read_only = true}); }),
              HasSubstr("--max-connections=3"));
  connect_to_service({.worker = 1, .workers = 2, .job = "a", .consistency = Consistency::async})
      .step();
}

}  // namespace
}  // namespace gradshard
