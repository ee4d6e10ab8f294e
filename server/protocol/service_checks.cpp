#include "server/protocol/service_checks.h"

#include <algorithm>
#include <ranges>

namespace gradshard::detail {
namespace {

/// A job is opened only after all shards have closed the previous one, and a transaction is
/// committed only after all have prepared it.
bool is_behind(const ShardStatus& later, const ShardState& earlier) {
  const ShardState& state = later.state;
  if (state.job.epoch != earlier.job.epoch)
    return state.job.epoch + (state.is_job_closed ? 1 : 0) < earlier.job.epoch;
  for (std::size_t i = 0; i < earlier.workers.size(); ++i) {
    if (later.last_prepared_transaction_ids.at(i) <
        earlier.workers[i].last_committed_transaction_id)
      return true;
  }
  return false;
}

std::string describe_shard(const ShardStatus& shard, const std::string& address) {
  return fmt::format("shard {} at {}", shard.state.shard_index, address);
}

}  // namespace

void check_shard_order(std::span<const ShardStatus> shards,
                       std::span<const std::string> addresses) {
  for (int i = 0; i < std::ssize(shards); ++i) {
    const ShardState& state = shards[i].state;
    if (state.shard_index == i && state.shard_count == std::ssize(shards)) continue;
    throw_error("addresses must be in order: expected shard {}/{} at {}, but it is shard {}/{}", i,
                shards.size(), addresses[i], state.shard_index, state.shard_count);
  }
}

void check_instance_ids(std::span<const ShardStatus> shards,
                        std::span<const std::string> addresses) {
  for (const auto& [shard, address] : std::views::zip(shards, addresses)) {
    const std::vector<std::uint64_t>& expected_ids = shard.state.job.shard_ids;
    if (expected_ids.empty()) continue;
    for (const auto& [other, other_address] : std::views::zip(shards, addresses)) {
      const int index = other.state.shard_index;
      const std::uint64_t expected_id =
          index >= 0 && index < std::ssize(expected_ids) ? expected_ids[index] : 0;
      if (expected_id == other.state.shard_instance_id) continue;
      throw_error(
          "shard instance id mismatch: {} expects {:016x}, but {} has {:016x}; that shard was "
          "restarted with an empty --data directory, or belongs to another service",
          describe_shard(shard, address), expected_id, describe_shard(other, other_address),
          other.state.shard_instance_id);
    }
  }
}

void check_no_shard_is_behind(std::span<const ShardStatus> earlier,
                              std::span<const ShardStatus> later,
                              std::span<const std::string> addresses) {
  const auto get_progress = [](const ShardStatus& shard) {
    std::int64_t transaction_count = 0;
    for (const WorkerState& worker : shard.state.workers)
      transaction_count += worker.last_committed_transaction_id;
    return std::pair(shard.state.job.epoch, transaction_count);
  };
  const auto newest = std::ranges::max_element(earlier, {}, get_progress);
  for (const auto& [shard, address] : std::views::zip(later, addresses)) {
    if (!is_behind(shard, newest->state)) continue;
    throw_error("{} is behind {}: its --data may have been restored from an older backup",
                describe_shard(shard, address),
                describe_shard(*newest, addresses[newest - earlier.begin()]));
  }
}

}  // namespace gradshard::detail
