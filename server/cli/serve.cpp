#include <sys/resource.h>

#include <charconv>
#include <csignal>

#include "comm/log.h"
#include "server/cli/commands.h"
#include "server/cli/terminal.h"

namespace gradshard::detail::cli {
namespace {

void parse_shard_argument(const std::string& text, int& shard_index, int& shard_count) {
  const char* end = text.data() + text.size();
  const auto first = std::from_chars(text.data(), end, shard_index);
  const auto second = *first.ptr == '/' ? std::from_chars(first.ptr + 1, end, shard_count) : first;
  if (first.ec != std::errc() || second.ec != std::errc() || *first.ptr != '/' ||
      second.ptr != end || shard_index < 0 || shard_index >= shard_count ||
      shard_count >= Placement::kMaxShardCount) {
    throw_error("--shard must be I/N with I from 0 to N - 1, not '{}'", text);
  }
}

/// Client connections must not exhaust the descriptors that the log and snapshots need.
void reserve_file_descriptors(int connection_count) {
  const rlim_t required_count = rlim_t{3} * connection_count + 256;
  rlimit limit{};
  getrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_max < required_count)
    throw_error("--max-connections={} requires {} file descriptors, but the system limit is {}",
                connection_count, required_count, limit.rlim_max);
  limit.rlim_cur = std::max(limit.rlim_cur, required_count);
  setrlimit(RLIMIT_NOFILE, &limit);
}

Timeout to_timeout(double seconds) {
  return std::chrono::round<Timeout>(std::chrono::duration<double>(seconds));
}

ServiceOptions build_service_options(const ServeOptions& options) {
  ServiceOptions service = options.service;
  DurableShardOptions& shard = service.shard;
  service.listen_address = Address::parse(options.listen);
  service.limits.job_timeout = to_timeout(options.job_timeout_seconds);
  service.connections.stall_timeout = to_timeout(options.stall_timeout_seconds);
  parse_shard_argument(options.shard, shard.engine.shard_index, shard.engine.shard_count);
  shard.device = options.device == "cuda" ? Device::cuda() : Device::cpu();
  shard.syncs_log = !options.skips_sync;
  if (!options.read_only_checkpoint.empty()) {
    service.checkpoint = open_checkpoint(options.read_only_checkpoint).directory;
    return service;
  }
  const Path data_directory =
      options.data_directory.empty()
          ? get_xdg_directory("XDG_DATA_HOME", ".local/share") /
                fmt::format("shard-{}-of-{}", shard.engine.shard_index, shard.engine.shard_count)
          : Path(options.data_directory);
  if (!options.is_in_memory) shard.data_directory = data_directory;
  shard.checkpoint_paths = CheckpointPathResolver(options.checkpoint_directory.empty()
                                                      ? data_directory / "checkpoints"
                                                      : Path(options.checkpoint_directory));
  return service;
}

std::string describe_storage(const ServiceOptions& service) {
  if (service.checkpoint) return "read-only from " + service.checkpoint->string();
  return service.shard.data_directory ? "from " + service.shard.data_directory->string()
                                      : "in memory";
}

}  // namespace

void serve_shard(const ServeOptions& options) {
  const ServiceOptions service_options = build_service_options(options);
  reserve_file_descriptors(service_options.connections.max_count);
  // A write to a closed pipe, or past the file size limit, then fails with an error code.
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
  Service service(service_options);
  service.stop_on_termination_signal();
  fmt::print("Serving shard {}/{} {}, on {}\n", service_options.shard.engine.shard_index,
             service_options.shard.engine.shard_count,
             escape_control_characters(describe_storage(service_options)),
             service.get_address().to_string());
  std::fflush(stdout);
  service.serve_until_stopped();
  log_info("stopped");
}

}  // namespace gradshard::detail::cli
