#include <fmt/format.h>

#include <array>
#include <csignal>
#include <thread>

#include "tests/server/service/chaos_worker.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

class ServiceChaos : public ServiceTest {
 protected:
  static constexpr int kFaultCount = 100;
  static constexpr int kStepsPerFault = 4;
  static constexpr int kStepCount = (kFaultCount + 1) * kStepsPerFault;

  void start_worker(int worker) {
    workers[worker].reset();
    workers[worker].emplace(
        fmt::format("{} {} {} {} {} {}", get_program_path("chaos_worker"), worker, kStepCount,
                    get_path("step-limit"), get_path(std::to_string(worker)),
                    fmt::join(get_addresses(), " ")),
        get_path("output"));
  }

  /// Waits until the workers have finished `step_count` steps.
  void wait_for_steps(int step_count) {
    wait_until([&] {
      for (auto& worker : workers) {
        if (worker->has_exited()) throw std::runtime_error(read_file(get_path("output")));
      }
      try {
        const auto workers = RawClient(shards[0].get_address()).request_status().state.workers;
        return !workers.empty() && workers[0].step_count >= step_count;
      } catch (const PeerError&) {
        return false;
      }
    });
  }

  std::array<std::optional<Process>, 2> workers;
};
INSTANTIATE_ON_DEVICES(ServiceChaos, kCpuOnly);

TEST_P(ServiceChaos, TrainingIsBitwiseIdenticalUnderRandomKillsAndDisconnects) {
  std::string expected_bytes;
  run_cluster({2, 2}, [&](Cluster& cluster) {
    const Floats weights = run_chaos_training(cluster, kStepCount, [](std::int64_t) {});
    if (cluster.rank() == 0) expected_bytes = serialize_weights(weights);
  });

  std::signal(SIGUSR1, SIG_IGN);        // A worker inherits this until it installs its handler.
  start_shards(2, "--min-log 128KiB");  // A snapshot every few steps.
  write_file(get_path("step-limit"), "g");
  for (const int worker : {0, 1}) start_worker(worker);
  Random random(GTEST_FLAG_GET(random_seed));
  for (int fault = 0, allowed_step_count = 1; fault < kFaultCount; ++fault) {
    const int target_index = static_cast<int>(random.draw_index(2));
    const std::int64_t fault_kind = random.draw_index(3);
    // One fault in four is injected during recovery from the previous fault.
    if (random.draw_index(4) > 0) wait_for_steps(allowed_step_count);
    write_file(get_path("step-limit"), std::string(allowed_step_count += kStepsPerFault, 'g'));
    std::this_thread::sleep_for(std::chrono::microseconds(random.draw_index(8000)));
    if (fault_kind == 0) shards[target_index].start();
    if (fault_kind == 1) start_worker(target_index);
    if (fault_kind == 2) workers[target_index]->send_signal(SIGUSR1);
  }
  write_file(get_path("step-limit"), std::string(kStepCount, 'g'));

  for (const int worker : {0, 1}) {
    ASSERT_EQ(workers[worker]->wait_for_exit(), 0) << read_file(get_path("output"));
    EXPECT_TRUE(read_file(get_path(std::to_string(worker))) == expected_bytes);
  }
}

}  // namespace
}  // namespace gradshard
