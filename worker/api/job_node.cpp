#include "worker/api/job_node.h"

#include <fmt/format.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

/// What a rank sends to all others when the cluster forms.
struct RankInfo {
  std::array<char, 256> host{};
  cpu_set_t cores{};
  std::array<char, 256> settings{};  ///< Those that all ranks must share.
};

RankInfo get_rank_info(const ClusterOptions& options) {
  RankInfo self;
  fmt::format_to_n(
      self.settings.data(), self.settings.size() - 1,
      "servers = {}, piece_bytes = {}, gpu_transport = {}, consistency = {}, staleness = {}, "
      "overlap_steps = {}",
      options.servers, options.piece_bytes, to_string(options.gpu_transport),
      to_string(options.consistency), options.staleness, options.overlap_steps);
  gethostname(self.host.data(), self.host.size() - 1);
  sched_getaffinity(0, sizeof self.cores, &self.cores);
  return self;
}

void check_same_settings(const std::vector<RankInfo>& ranks) {
  const RankInfo& first = ranks.front();
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) {
    const RankInfo& other = ranks[rank];
    if (other.settings == first.settings) continue;
    throw_error<MismatchError>("the ranks' options differ: rank 0 has {}; rank {} has {}",
                               first.settings.data(), rank, other.settings.data());
  }
}

/// A rank's cores, divided among the ranks that may run on them.
int get_cores_per_rank(const RankInfo& self, const std::vector<RankInfo>& ranks) {
  const auto sharing_count = std::ranges::count_if(ranks, [&](const RankInfo& other) {
    cpu_set_t common;
    CPU_AND(&common, &self.cores, &other.cores);
    return other.host == self.host && CPU_COUNT(&common) > 0;
  });
  return std::max(1, CPU_COUNT(&self.cores) / std::max(1, static_cast<int>(sharing_count)));
}

/// Divides the host's memory among its ranks that have a shard.
void set_memory_budget(const RankInfo& self, const std::vector<RankInfo>& ranks,
                       const ClusterTopology& topology) {
  int shard_count = 0;
  for (int i = 0; i < topology.shard_count; ++i)
    shard_count += ranks[topology.get_shard_rank(i)].host == self.host ? 1 : 0;
  get_process_budget()->set_limit_bytes(get_default_budget_bytes(std::max(1, shard_count)));
}

}  // namespace

std::shared_ptr<Node> create_job_node(const ClusterOptions& options, ConnectRanks connect_ranks) {
  ClusterOptions resolved = options;
  resolved.gpu_transport = get_requested_gpu_transport(options.gpu_transport);
  // Invalid options are rejected after the all-gather, so that no rank is left waiting for this
  // one.
  const bool has_timeout = options.timeout > Timeout::zero();
  std::unique_ptr<JobTransport> transport = connect_ranks(
      has_timeout ? options.timeout : ClusterOptions().timeout, resolved.gpu_transport);
  const RankInfo self = get_rank_info(resolved);
  const std::vector<RankInfo> ranks = transport->all_gather(self);
  check_same_settings(ranks);
  if (resolved.threads == 0) resolved.threads = get_cores_per_rank(self, ranks);
  set_memory_budget(self, ranks, get_topology(resolved, static_cast<int>(ranks.size())));
  return std::make_shared<Node>(std::move(transport), resolved);
}

}  // namespace gradshard::detail
