// Times a service over loopback: against raw TCP plus a local step, with the log and TLS, and with
// many clients. Each shard and client has one thread. Usage: bench_service [steps] [clients]

#include <fmt/core.h>
#include <gradshard/gradshard.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <deque>
#include <future>
#include <iostream>
#include <latch>
#include <numeric>
#include <random>
#include <thread>

#include "tests/support/processes.h"

namespace gradshard {
namespace {

using Clock = std::chrono::steady_clock;
using Ids = std::vector<std::int64_t>;
using Durations = std::vector<double>;

constexpr std::int64_t kRowCount = 4 << 20;

struct Workload {
  const char* name;
  std::int64_t dim;
  std::int64_t id_count;
  double zipf_fraction;  ///< The other ids are uniform.

  /// Returns the distinct ids of a step, in random order.
  Ids draw_ids(std::mt19937_64& random) const {
    constexpr double kExponent = 1 - 1.05;
    std::uniform_real_distribution<double> uniform;
    Ids ids(id_count);
    for (std::int64_t& id : ids) {
      const double rank =
          std::pow(1 + uniform(random) * (std::pow(kRowCount, kExponent) - 1), 1 / kExponent);
      const auto draw =
          uniform(random) < zipf_fraction ? static_cast<std::uint64_t>(rank) : random();
      id = static_cast<std::int64_t>(draw * 2654435761 % kRowCount);
    }
    std::ranges::sort(ids);
    ids.erase(std::ranges::unique(ids).begin(), ids.end());
    std::ranges::shuffle(ids, random);
    return ids;
  }
};

constexpr Workload kSmall{"`small`", 64, 1024, 1};
constexpr std::array kWorkloads{Workload{"`uniform`", 64, 262'144, 0},
                                Workload{"`zipf`", 64, 262'144, 1},
                                Workload{"`narrow`", 16, 262'144, 1},
                                kSmall,
                                Workload{"`hot`", 64, 131'072, 0},
                                Workload{"dim 7, 30 ids", 7, 30, 0},
                                Workload{"dim 100, 20,000 ids", 100, 20'000, 0}};

double measure_seconds(const std::function<void()>& function) {
  const Clock::time_point start = Clock::now();
  function();
  return std::chrono::duration<double>(Clock::now() - start).count();
}

double compute_quantile(Durations durations, double fraction) {
  std::ranges::sort(durations);
  return durations[static_cast<std::size_t>(fraction * static_cast<double>(durations.size() - 1))];
}

/// Two blocking sockets that transfer the bytes of a pull and a push without processing them.
class RawTcpBaseline {
 public:
  RawTcpBaseline(std::int64_t dim, std::int64_t max_row_count) : row_bytes_(4 * dim) {
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}};
    socklen_t size = sizeof address;
    auto* socket_address = reinterpret_cast<sockaddr*>(&address);
    if (bind(listener, socket_address, size) != 0 ||
        getsockname(listener, socket_address, &size) != 0 || listen(listener, 1) != 0 ||
        connect(client_.socket, socket_address, size) != 0) {
      throw std::runtime_error("cannot connect over loopback");
    }
    server_.socket = accept(listener, nullptr, nullptr);
    close(listener);
    for (Endpoint* end : {&client_, &server_}) {
      const int enabled = 1;
      setsockopt(end->socket, IPPROTO_TCP, TCP_NODELAY, &enabled, sizeof enabled);
      end->memory = Tensor::zeros({1 + max_row_count * (1 + dim)}, DType::int64);
    }
    server_thread_ = std::jthread([this] {
      while (server_.receive(8)) {
        const std::int64_t row_count = *server_.memory.data<std::int64_t>();
        server_.receive(8 * row_count);
        server_.send(row_bytes_ * row_count);
        server_.receive((8 + row_bytes_) * row_count);
        server_.send(8);
      }
      close(server_.socket);
    });
  }
  RawTcpBaseline(const RawTcpBaseline&) = delete;
  RawTcpBaseline& operator=(const RawTcpBaseline&) = delete;
  ~RawTcpBaseline() { close(client_.socket); }

  void pull_and_push(std::int64_t row_count) const {
    *client_.memory.mutable_data<std::int64_t>() = row_count;
    client_.send(8 + 8 * row_count);
    client_.receive(row_bytes_ * row_count);
    client_.send((8 + row_bytes_) * row_count);
    client_.receive(8);
  }

 private:
  struct Endpoint {
    int socket = -1;
    Tensor memory = {};

    void send(std::int64_t bytes) const { ::send(socket, memory.raw(), bytes, 0); }
    bool receive(std::int64_t bytes) const {
      return recv(socket, memory.mutable_raw(), bytes, MSG_WAITALL) == bytes;
    }
  };

  std::int64_t row_bytes_;
  Endpoint client_{socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
  Endpoint server_;
  std::jthread server_thread_;
};

struct Trainer {
  Trainer(Cluster connected_cluster, const Workload& workload)
      : cluster(std::move(connected_cluster)),
        table(cluster.table({.name = "items", .rows = kRowCount, .dim = workload.dim})),
        gradients(Tensor(std::vector<float>(workload.id_count * workload.dim, 1),
                         {workload.id_count, workload.dim})
                      .to(Device::cpu())) {}

  void run_step(const Ids& ids) {
    table.push(table.lookup(ids), gradients.slice(0, std::ssize(ids)));
    cluster.step();
  }

  Cluster cluster;
  Table table;
  Tensor gradients;
};

void measure_steps(const Workload& workload, const std::string& certificate_path) {
  std::mt19937_64 random(1);
  std::vector<Ids> batches(std::clamp<std::int64_t>((1 << 18) / workload.id_count, 3, 200));
  for (Ids& batch : batches) batch = workload.draw_ids(random);

  const std::string tls =
      "--tls-cert " + certificate_path + " --tls-key " + certificate_path + ".key ";
  std::deque<ShardProcess> shards;
  std::deque<Trainer> trainers;
  trainers.emplace_back(Cluster::local({.threads = 1}), workload);
  for (const std::string& options :
       std::vector<std::string>{"--in-memory", tls + "--in-memory", "--no-sync", ""}) {
    const std::string address = shards.emplace_back("--threads 1 " + options).get_address();
    trainers.emplace_back(
        Cluster::connect(
            {address}, {.ca_file = options.starts_with(tls) ? certificate_path : "", .threads = 1}),
        workload);
  }
  const RawTcpBaseline baseline(workload.dim, workload.id_count);
  std::vector<Durations> durations(1 + trainers.size());
  for (int round = 0; round < 6; ++round) {
    for (std::size_t variant = 0; variant < durations.size(); ++variant) {
      for (const Ids& ids : batches) {
        const double duration = measure_seconds([&] {
          variant < trainers.size() ? trainers[variant].run_step(ids)
                                    : baseline.pull_and_push(std::ssize(ids));
        });
        if (round > 0) durations[variant].push_back(duration);
      }
    }
  }
  for (const Trainer& trainer : trainers) {
    const auto read_rows = [&](const Trainer& source) {
      return source.table.lookup(batches[0]).values().to_vector<float>();
    };
    if (read_rows(trainer) != read_rows(trainers.front()))
      throw std::runtime_error("the service's weights differ from the local cluster's");
  }
  const auto get_median = [&](std::size_t variant) {
    return compute_quantile(durations[variant], 0.5);
  };
  fmt::print("| {} | {:.3g} + {:.3g} | {:.3g} | {:.2f} | {:.1f}x | {:.1f}x | {:.1f}x |\n",
             workload.name, 1e3 * get_median(5), 1e3 * get_median(0), 1e3 * get_median(1),
             get_median(1) / (get_median(5) + get_median(0)), get_median(2) / get_median(1),
             get_median(3) / get_median(1), get_median(4) / get_median(1));
}

/// Runs `small` lookups for two seconds, with steps if `is_training`. Returns a table cell.
std::string measure_clients(const ShardProcess& shard, int client_count, bool is_training) {
  std::latch start_latch(client_count);
  const auto run_client = [&](int client) {
    Trainer trainer(Cluster::connect({shard.get_address()}, {.worker = client,
                                                             .workers = client_count,
                                                             .consistency = Consistency::async,
                                                             .read_only = !is_training,
                                                             .threads = 1}),
                    kSmall);
    std::mt19937_64 random(client);
    std::vector<Ids> batches(50);
    for (Ids& batch : batches) batch = kSmall.draw_ids(random);
    start_latch.arrive_and_wait();
    Durations durations;
    for (const auto end = Clock::now() + std::chrono::seconds(2); Clock::now() < end;) {
      const Ids& ids = batches[durations.size() % batches.size()];
      durations.push_back(measure_seconds(
          [&] { is_training ? trainer.run_step(ids) : void(trainer.table.lookup(ids)); }));
    }
    return durations;
  };
  std::vector<std::future<Durations>> futures(client_count);
  for (int client = 0; client < client_count; ++client)
    futures[client] = std::async(std::launch::async, run_client, client);
  Durations all_durations;
  for (auto& client : futures) std::ranges::copy(client.get(), std::back_inserter(all_durations));
  return fmt::format(" {:.2f} / {:.2f} ({}/s) |", 1e3 * compute_quantile(all_durations, 0.5),
                     1e3 * compute_quantile(all_durations, 0.99), all_durations.size() / 200 * 100);
}

void print_step_table() {
  const TemporaryDirectory directory;
  create_self_signed_certificate(directory / "certificate");
  fmt::print(
      "\n| Pull + push | Bare TCP + local, ms | `--in-memory`, ms | Ratio | With TLS | `--no-sync` "
      "| Synced log |\n");
  fmt::print("|---|---|---|---|---|---|---|\n");
  for (const Workload& workload : kWorkloads) measure_steps(workload, directory / "certificate");
}

void print_client_table() {
  fmt::print("\n| p50 / p99, ms | 1 client | 8 clients | 64 clients |\n|---|---|---|---|\n");
  for (const bool is_logged : {false, true}) {
    const ShardProcess shard(is_logged ? "--threads 1" : "--threads 1 --in-memory");
    for (const bool is_training : {true, false}) {
      if (is_logged && !is_training) continue;
      const char* storage_mode = is_logged ? "synced log" : "`--in-memory`";
      fmt::print("| Pull{}, {} |", is_training ? " + push" : "", storage_mode);
      for (const int client_count : {1, 8, 64})
        fmt::print("{}", measure_clients(shard, client_count, is_training));
      fmt::print("\n");
    }
  }
}

}  // namespace
}  // namespace gradshard

int main(int argc, char** argv) try {
  const gradshard::TemporaryDirectory home_directory;
  set_xdg_directories(home_directory);
  for (const std::string_view part : std::span(argv + 1, argc - 1))
    part == "clients" ? gradshard::print_client_table() : gradshard::print_step_table();
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
