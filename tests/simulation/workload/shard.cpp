// The only file of the workload that uses the library's internals.

#include <gradshard/error.h>

#include "tests/simulation/workload/shard.h"

#include <ranges>

#include "server/service/blocking_client.h"
#include "server/service/service.h"
#include "tests/simulation/environment/environment.h"

namespace gradshard::simulation {

std::string get_shard_address(int shard_index) {
  return fmt::format("shard.invalid:{}", 7000 + shard_index);
}

std::vector<std::int64_t> request_table_step_counts() {
  for (;; Environment::get_current_process()->sleep(std::chrono::milliseconds(20))) {
    try {
      detail::BlockingClient client(detail::Address::parse(get_shard_address(0)), {},
                                    std::chrono::seconds(5));
      client.send_handshake(detail::find_token(detail::Access::read));
      const detail::Reply reply = client.send_request({{detail::Operation::get_status}});
      return detail::parse_json<detail::ShardStatus>(reply.payload).state.tables |
             std::views::transform(&detail::TableState::step_count) |
             std::ranges::to<std::vector>();
    } catch (const PeerError&) {
      Environment::get_current_process()->throw_if_killed();
    }
  }
}

void run_shard(const Scenario& scenario, int shard_index,
               const std::filesystem::path& data_directory,
               const std::filesystem::path& checkpoint_directory) {
  detail::ServiceOptions options;
  options.listen_address = detail::Address::parse(get_shard_address(shard_index));
  options.thread_count = 1;
  options.shard.engine.shard_index = shard_index;
  options.shard.engine.shard_count = scenario.shard_count;
  options.shard.device = Device::cpu();
  options.shard.data_directory = data_directory;
  options.shard.checkpoint_paths = detail::CheckpointPathResolver(checkpoint_directory);
  options.shard.syncs_log = scenario.syncs_log;
  options.shard.min_log_bytes = scenario.min_log_bytes;
  options.limits.max_request_bytes = kMaxRequestBytes;
  options.limits.job_timeout = std::chrono::milliseconds(20);

  std::optional<detail::Service> service;
  try {
    service.emplace(options);
  } catch (const FileError& error) {
    // A shard's first start needs disk space.
    if (std::string_view(error.what()).contains("No space left on device")) return;
    throw;
  }
  service->stop_on_termination_signal();
  service->serve_until_stopped();
}

}  // namespace gradshard::simulation
