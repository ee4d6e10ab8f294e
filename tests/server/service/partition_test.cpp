#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <thread>

#include "tests/server/service/chaos_worker.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

constexpr auto kUnshareNetworkPrefix = "unshare --user --map-root-user --net ";

/// Three network namespaces, at 10.0.0.1 to 10.0.0.3, on an isolated switch.
class VirtualNetwork {
 public:
  explicit VirtualNetwork(const std::string& log_path)
      : switch_(std::string(kUnshareNetworkPrefix) + kIdleCommand, log_path) {
    wait_for_namespace(switch_);
    run_ip_command(switch_, "link add name switch up type bridge");
    for (int host = 0; host < 3; ++host) {
      wait_for_namespace(hosts_.emplace_back(
          make_nsenter_prefix(switch_) + "unshare --net " + kIdleCommand, log_path));
      run_ip_command(
          switch_, fmt::format("link add name port{} up master switch type veth peer eth0 netns {}",
                               host, hosts_[host].get_pid()));
      run_ip_command(hosts_[host], fmt::format("address add 10.0.0.{}/24 dev eth0", host + 1));
      for (const std::string link : {"lo", "eth0"})
        run_ip_command(hosts_[host], "link set " + link + " up");
    }
  }

  /// Returns the prefix that runs a command on `host`.
  std::string make_host_prefix(int host) const { return make_nsenter_prefix(hosts_[host]); }
  /// Drops the packets of `host`, without notifying it or its peers.
  void disconnect_host(int host) const {
    run_ip_command(switch_, fmt::format("link set port{} nomaster", host));
  }
  void reconnect_host(int host) const {
    run_ip_command(switch_, fmt::format("link set port{} master switch", host));
  }

 private:
  static constexpr auto kIdleCommand = "sleep 600";

  static void wait_for_namespace(const Process& namespace_process) {
    wait_until([&] {
      return read_file(fmt::format("/proc/{}/comm", namespace_process.get_pid())) == "sleep\n";
    });
  }
  static std::string make_nsenter_prefix(const Process& namespace_process) {
    return fmt::format("nsenter --target {} --user --net --preserve-credentials ",
                       namespace_process.get_pid());
  }
  static void run_ip_command(const Process& namespace_process, const std::string& arguments) {
    const CommandResult result =
        run_command(make_nsenter_prefix(namespace_process) + "ip " + arguments);
    if (result.status != 0) throw std::runtime_error(arguments + ": " + result.output);
  }

  Process switch_;
  std::deque<Process> hosts_;
};

/// Host 0 has shard 0 and worker 0, host 1 has shard 1, and host 2 has worker 1.
class ServicePartition : public ServiceTest {
 protected:
  static constexpr int kStepsPerPhase = 50;
  static constexpr int kStepCount = 8 * kStepsPerPhase;

  void start_shard(int shard) {
    servers[shard].reset();
    servers[shard].emplace(
        fmt::format("{0}{1} serve --listen 10.0.0.{2}:7070 --shard {3}/2 --data {4}{3} --threads 1 "
                    "--tls-cert {5} --tls-key {5}.key",
                    network->make_host_prefix(shard), get_program_path("gradshard"), shard + 1,
                    shard, get_path("data"), get_path("certificate")),
        get_path("output"));
  }
  std::string make_client_command(int host, const std::string& name) const {
    return network->make_host_prefix(host) + "env GRADSHARD_CA_FILE=" + get_path("certificate") +
           " " + get_program_path(name);
  }
  void start_worker(int worker) {
    workers[worker].emplace(
        fmt::format("{} {} {} {} {} 10.0.0.1:7070 10.0.0.2:7070",
                    make_client_command(2 * worker, "chaos_worker"), worker, kStepCount,
                    get_path("step-limit"), get_path(std::to_string(worker))),
        get_path("output"));
  }

  void raise_step_limit() {
    write_file(get_path("step-limit"), std::string(allowed_step_count += kStepsPerPhase, 'g'));
  }
  bool has_reached_step_limit() const {
    const std::string status =
        run_command(make_client_command(0, "gradshard") + " status 10.0.0.1:7070").output;
    return testing::Value(status,
                          testing::ContainsRegex(fmt::format("\n0 +{} ", allowed_step_count)));
  }

  bool has_connection_of_last_host() const {
    return std::ranges::any_of(std::array{0, 1, 2}, [&](int host) {
      return run_command(network->make_host_prefix(host) + "ss --tcp --numeric state established")
          .output.contains("10.0.0.3:");
    });
  }

  int allowed_step_count = 0;
  std::optional<VirtualNetwork> network;
  std::array<std::optional<Process>, 2> servers;
  std::array<std::optional<Process>, 2> workers;
};
INSTANTIATE_ON_DEVICES(ServicePartition, kCpuOnly);

TEST_P(ServicePartition, TrainingBlocksDuringPartitionAndResumesBitwiseIdentically) {
  const CommandResult probe =
      run_command(std::string(kUnshareNetworkPrefix) + "ip link add type bridge");
  if (probe.status != 0) GTEST_SKIP() << "network namespaces cannot be created: " << probe.output;
  std::string expected_bytes;
  run_cluster({2, 2}, [&](Cluster& cluster) {
    const Floats weights = run_chaos_training(cluster, kStepCount, [](std::int64_t) {});
    if (cluster.rank() == 0) expected_bytes = serialize_weights(weights);
  });

  network.emplace(get_path("output"));
  create_self_signed_certificate(get_path("certificate"), "IP:10.0.0.1,IP:10.0.0.2");
  raise_step_limit();
  for (const int index : {0, 1}) start_shard(index), start_worker(index);
  for (const int host : {0, 1, 2}) {
    wait_until([&] { return has_reached_step_limit(); });
    raise_step_limit();
    network->disconnect_host(host);
    raise_step_limit();
    if (host == 1) start_shard(1);  // Its peers receive no FIN or RST.
    // The last partition is longer than the TCP keepalive timeout.
    std::this_thread::sleep_for(host == 2 ? 35s : 2s);
    EXPECT_FALSE(has_reached_step_limit());
    // Both ends have closed the connections, even those with unacknowledged bytes.
    if (host == 2) wait_until([&] { return !has_connection_of_last_host(); });
    network->reconnect_host(host);
  }
  raise_step_limit();

  for (const int worker : {0, 1}) {
    ASSERT_EQ(workers[worker]->wait_for_exit(), 0) << read_file(get_path("output"));
    EXPECT_TRUE(read_file(get_path(std::to_string(worker))) == expected_bytes);
  }
}

}  // namespace
}  // namespace gradshard
