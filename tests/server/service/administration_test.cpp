// Checkpoints, metrics and status of a service, and its memory and CPU usage.

#include <fmt/format.h>

#include <filesystem>
#include <thread>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

namespace fs = std::filesystem;
using testing::ContainsRegex;
using testing::ElementsAre;

using ServiceCheckpoints = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceCheckpoints, kCpuAndGpu);

TEST_P(ServiceCheckpoints, LoadResumesJobOnAnyShardCountAndWithoutService) {
  Bits expected_bits;
  const auto finish_training = [&](Cluster& cluster, const std::vector<Table>& tables) {
    run_training_steps(cluster, tables, 4, 8);
    const Bits bits = read_weight_bits(tables);
    if (cluster.rank() == 0 && expected_bits.empty()) expected_bits = bits;
    if (cluster.rank() == 0) EXPECT_EQ(bits, expected_bits);
  };
  start_shards(2);
  run_workers({.workers = 2}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    run_training_steps(cluster, tables, 0, 4);
    cluster.save("day 1", {.blob = std::to_string(cluster.rank())});
    finish_training(cluster, tables);
  });
  run_cluster({2, 0}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    cluster.load(get_path("saved/day 1"));
    finish_training(cluster, tables);
  });
  for (const int shard_count : {1, 2, 3}) {
    start_shards(shard_count);
    run_workers({.workers = 2, .job = "a"}, [&](Cluster& cluster) {
      EXPECT_THAT(cluster.load("day 1").blobs, ElementsAre("0", "1"));
    });
    // A load is durable without its checkpoint.
    fs::rename(get_path("saved"), get_path("moved"));
    for (ShardProcess& shard : shards) shard.restart();
    run_workers({.workers = 2, .job = "a"},
                [&](Cluster& cluster) { finish_training(cluster, make_tables(cluster)); });
    fs::rename(get_path("moved"), get_path("saved"));
  }
}

TEST_P(ServiceCheckpoints, SaveAndLoadAcceptNamesAndRejectPaths) {
  start_shards(2);
  Cluster cluster = connect_to_service();
  cluster.table(make_sgd_table_options(2));
  for (const std::string& name :
       std::vector<std::string>{"", ".", "..", "../c", "a/../../c", "a/..", get_path("c"), "a\nb",
                                std::string(300, 'a')}) {
    EXPECT_THAT(get_error_message([&] { cluster.save(name); }), HasSubstr("not a path")) << name;
    EXPECT_THAT(get_error_message([&] { cluster.load(name); }), HasSubstr("not a path")) << name;
    EXPECT_THAT(get_error_message([&] { cluster.load_newest(name); }), HasSubstr("not a path"))
        << name;
  }
  EXPECT_FALSE(fs::exists(get_path("c")));
  EXPECT_FALSE(cluster.load_newest("run"));
  for (const char* blob : {"1", "2", "3"}) cluster.save_next("run", 2, {.blob = blob});
  EXPECT_EQ(cluster.load_newest("run")->folder, "run/checkpoint-000003");
  EXPECT_EQ(cluster.load("run/checkpoint-000002").blobs.front(), "2");
  EXPECT_THAT(get_error_message([&] { cluster.save("run/checkpoint-000002"); }),
              HasSubstr("not a path"));
}

TEST_P(ServiceCheckpoints, CorruptOrUnsharedCheckpointThrowsAndKeepsTables) {
  start_shards(2);
  Cluster cluster = connect_to_service();
  const Table table = cluster.table(make_sgd_table_options(2));
  cluster.save("c");
  add_to_row(cluster, table, 0, 1);
  const std::string file = get_shard_file_path(get_path("saved/c"), 1);
  std::string bytes = read_file(file);
  bytes.back() ^= 1;
  write_file(file, bytes);
  EXPECT_THAT(get_error_message<FileError>([&] { cluster.load("c"); }), HasSubstr(file));
  EXPECT_EQ(read_all_rows(table), (Floats{1, 0}));

  const ShardProcess first_shard("--shard 0/2");
  const ShardProcess second_shard("--shard 1/2");
  EXPECT_THAT(get_error_message<FileError>([&] {
                Cluster::connect({first_shard.get_address(), second_shard.get_address()}).save("c");
              }),
              HasSubstr("all shards must share one --checkpoints directory"));
}

TEST_P(ServiceCheckpoints, SaveAndLoadSurviveShardRestarts) {
  start_shards(2);
  Cluster cluster = connect_to_service();
  const Table table = cluster.table(make_sgd_table_options(1'000'000));
  Random random(3);
  for (int round = 1; round <= 12; ++round) {
    auto restart_task =
        std::async(std::launch::async, [&, delay_microseconds = random.draw_index(60'000)] {
          std::this_thread::sleep_for(std::chrono::microseconds(delay_microseconds));
          shards[round % 2].restart();
        });
    add_to_row(cluster, table, 5, 1);
    EXPECT_EQ(cluster.save_next("run", 1), fmt::format("run/checkpoint-{:06}", round));
    add_to_row(cluster, table, 5, 100);
    EXPECT_EQ(cluster.load_newest("run")->step, round);
    restart_task.get();
    EXPECT_EQ(read_rows(table, {5})[0], round);
  }
}

TEST_P(ServiceCheckpoints, ReadOnlyServiceServesCheckpointOnAnyShardCount) {
  Bits saved_bits;
  run_cluster({1, 2}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    run_training_steps(cluster, tables, 0, 2);
    cluster.save_next(get_path("run"), 1);
    saved_bits = read_weight_bits(tables);
  });
  start_shards(3, "--read-only " + get_path("run"));
  Cluster reader = connect_to_service({.read_only = true});
  const auto tables = make_tables(reader);
  shards[1].restart();
  EXPECT_EQ(read_weight_bits(tables), saved_bits);
  EXPECT_THAT(get_error_message([&] { connect_to_service(); }), HasSubstr("serves a checkpoint"));
  EXPECT_THAT(
      RawClient(shards[0].get_address()).send_request({{detail::Operation::close_job}}).payload,
      HasSubstr("read-only"));
}

class ServiceMonitoring : public ServiceTest {
 protected:
  /// Returns the complete response, including its headers.
  std::string send_http_request(const std::string& request) const {
    RawClient client(shards[0].get_address(), detail::Access::none);
    client.send_bytes(detail::encode_bytes(client.get_context(), request));
    std::string response;
    get_error_message<PeerError>([&] {
      for (std::array<std::byte, 1> byte{};; response += static_cast<char>(byte[0]))
        client.receive_bytes(byte);
    });
    return response;
  }
};
INSTANTIATE_ON_DEVICES(ServiceMonitoring, kCpuOnly);

TEST_P(ServiceMonitoring, HealthIsPublicAndMetricsRequireToken) {
  start_shards(1);
  run_workers({.workers = 2, .consistency = Consistency::async}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(10, 1, "a\"} 1\n\\"));
    read_rows(table, {1, 2, 2});
    cluster.barrier();
    add_to_row(cluster, table, 1, 1);
    cluster.barrier();
    if (cluster.rank() == 0) cluster.save("c");
  });
  EXPECT_THAT(send_http_request("GET /healthz HTTP/1.0\r\n\r\n"),
              ContainsRegex("^HTTP/1.1 200.*\r\n\r\nok\n$"));
  EXPECT_THAT(send_http_request("GET /metrics HTTP/1.1\r\n\r\n"), HasSubstr("401"));
  EXPECT_THAT(send_http_request("GET /metrics HTTP/1.1\r\nAuthorization: Bearer\r\n\r\n"),
              HasSubstr("401"));
  EXPECT_THAT(send_http_request("GET /../log HTTP/1.1\r\n\r\n"), HasSubstr("404"));
  EXPECT_THAT(send_http_request("not a request at all\r\n\r\n"), HasSubstr("400"));

  const std::string metrics = send_http_request("GET /metrics HTTP/1.1\r\nAuthorization: Bearer " +
                                                find_token(detail::Access::read) + "\r\n\r\n");
  for (const char* line :
       {"rows_total{%,operation=\"pull\"} 4\n", "bytes_total{%,operation=\"push\"} 24\n",
        "latency_seconds_bucket{%,operation=\"push\",le=\"+Inf\"} 2\n",
        "staleness_steps_sum{%} 1\n", "table_memory_bytes{%} 40\n", "table_log_bytes{%} 24\n",
        "checkpoint_age_seconds{%} "}) {
    std::string expected = std::string("\ngradshard_") + line;
    EXPECT_THAT(metrics,
                HasSubstr(expected.replace(expected.find('%'), 1, R"(table="a\"} 1\n\\")")));
  }
}

TEST_P(ServiceMonitoring, StatusNamesAwaitedWorker) {
  start_shards(2);
  Cluster cluster = connect_to_service({.workers = 2, .job = "day\033[2J"});
  cluster.table(make_sgd_table_options(10, 1, "items\n"));
  Ticket<StepReport> step = cluster.step_async();
  wait_until(
      [&] { return !RawClient(shards[0].get_address()).request_status().awaited_workers.empty(); });
  const std::string command =
      fmt::format("{} status {}", get_program_path("gradshard"), fmt::join(get_addresses(), " "));
  const CommandResult result = run_command(command);
  EXPECT_EQ(result.status, 0);
  EXPECT_THAT(
      result.output,
      AllOf(ContainsRegex("0/2 .* waiting for worker 1\n"), HasSubstr("job 'day\\x1b[2J'"),
            ContainsRegex("\n1 +0 +has not joined, waited for\n"), HasSubstr("items\\x0a")));
  connect_to_service({.worker = 1, .workers = 2, .job = "day\033[2J"}).step();
  step.wait();

  shards[1].kill();
  const CommandResult partial_result = run_command(command);
  EXPECT_EQ(partial_result.status, 1);
  EXPECT_THAT(partial_result.output,
              AllOf(HasSubstr("ready"), HasSubstr("no answer"), HasSubstr("refused")));
}

TEST_P(ServiceMonitoring, StatusFailsIfClientsRejectTheService) {
  namespace fs = std::filesystem;
  start_shards(2);
  const auto run_status = [](const Addresses& addresses) {
    return run_command(
        fmt::format("{} status {}", get_program_path("gradshard"), fmt::join(addresses, " ")));
  };
  const auto expect_failure = [&](const Addresses& addresses, const char* cause) {
    const CommandResult result = run_status(addresses);
    EXPECT_EQ(result.status, 1);
    EXPECT_THAT(result.output, AllOf(HasSubstr(cause), testing::Not(HasSubstr("ready"))));
  };
  const Addresses addresses = get_addresses();
  const std::string data_directory = shards[1].get_data_directory();
  connect_to_service({.job = "a"}).step();
  fs::copy(data_directory, get_path("backup"), fs::copy_options::recursive);
  connect_to_service({.job = "a"}).step();
  EXPECT_EQ(run_status(addresses).status, 0);
  EXPECT_EQ(run_status({addresses[1]}).status, 0);
  expect_failure({addresses[1], addresses[0]}, "must be in order");

  shards[1].kill();
  fs::remove_all(data_directory);
  shards[1].restart();
  expect_failure(addresses, "empty --data directory");

  shards[1].kill();
  fs::remove_all(data_directory);
  fs::copy(get_path("backup"), data_directory, fs::copy_options::recursive);
  shards[1].restart();
  expect_failure(addresses, "older backup");
}

TEST_P(ServiceMonitoring, ResidentMemoryIsStableOver100000StepsAndIdleShardSleeps) {
  start_shards(1, "--no-sync --min-log 1MiB");
  Cluster cluster = connect_to_service();
  const Table table = cluster.table(make_sgd_table_options(1000, 4));
  Random random(1);
  const auto train_and_measure_memory = [&](int step_count) {
    for (int step = 0; step < step_count; ++step) {
      const Found found = table.lookup(random.draw_uniform_ids(1 + step % 20, 1000));
      cluster.step(found, found.values());
    }
    return read_process_status_bytes("RssAnon", std::to_string(shards[0].get_process().get_pid()));
  };
#ifndef __SANITIZE_ADDRESS__  // ASan retains freed memory, and is slow.
  const std::int64_t initial_bytes = train_and_measure_memory(5000);
  EXPECT_LT(train_and_measure_memory(95'000) - initial_bytes, 256 << 10);
#endif
  train_and_measure_memory(1);
  const double initial_cpu_seconds = shards[0].get_process().get_cpu_seconds();
  std::this_thread::sleep_for(2s);
  EXPECT_LT(shards[0].get_process().get_cpu_seconds() - initial_cpu_seconds, 0.02);
}

}  // namespace
}  // namespace gradshard
