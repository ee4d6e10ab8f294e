#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <ranges>

#include "server/cli/commands.h"
#include "server/cli/terminal.h"
#include "server/protocol/service_checks.h"
#include "server/protocol/table_spec.h"
#include "server/service/blocking_client.h"

namespace gradshard::detail::cli {
namespace {

ShardStatus request_shard_status(const std::string& address, const std::string& ca_file) {
  BlockingClient caller(Address::parse(address), find_ca_file(ca_file), std::chrono::seconds(5));
  Reply reply = caller.send_handshake(find_token(Access::read));
  if (reply.is_ok()) reply = caller.send_request({{Operation::get_status}});
  if (!reply.is_ok()) throw_error("{}: {}", address, reply.payload);
  return parse_json<ShardStatus>(reply.payload);
}

std::string describe_state(const ShardStatus& shard) {
  if (!shard.active_task.empty()) return "busy with " + shard.active_task;
  if (shard.awaited_workers.empty()) return shard.is_read_only ? "read-only" : "ready";
  return "waiting for " + describe_ranks(shard.awaited_workers, "worker");
}

std::vector<std::string> format_shard_row(const std::string& address, const ShardStatus& shard) {
  double table_bytes = 0;
  for (const TableState& table : shard.state.tables)
    table_bytes += static_cast<double>(table.byte_count);
  return {address,
          fmt::format("{}/{}", shard.state.shard_index, shard.state.shard_count),
          fmt::to_string(shard.client_count - 1),  // Excludes this connection.
          format_byte_count(table_bytes),
          shard.log_bytes < 0 ? "none" : format_byte_count(static_cast<double>(shard.log_bytes)),
          describe_state(shard)};
}

void print_workers(const std::vector<ShardStatus>& shards) {
  const ShardStatus& first = shards.front();
  if (first.state.workers.empty()) return;
  TextTable rows{{"worker", "steps", "state"}};
  for (int worker = 0; const WorkerState& worker_state : first.state.workers) {
    const auto is_listed_in = [&](std::vector<int> ShardStatus::* list) {
      return std::ranges::any_of(shards, [&](const ShardStatus& shard) {
        return std::ranges::contains(shard.*list, worker);
      });
    };
    std::string state =
        is_listed_in(&ShardStatus::connected_workers) ? "connected" : "not connected";
    if (worker_state.has_left) state = "has left";
    if (worker_state.incarnation == 0) state = "has not joined";
    if (worker_state.has_committed_transaction()) state += ", waiting";
    if (is_listed_in(&ShardStatus::awaited_workers)) state += ", waited for";
    rows.push_back({fmt::to_string(worker++), fmt::to_string(worker_state.step_count), state});
  }
  fmt::print("\nTraining {}\n",
             escape_control_characters(first.state.job.options.to_description()));
  print_table(rows);
}

void print_tables(const ShardState& shard_state) {
  if (shard_state.tables.empty()) return;
  TextTable rows{{"table", "rows", "dim", "optimizer", "rate", "steps", "per shard"}};
  for (const TableState& table : shard_state.tables) {
    const TableOptions options = parse_table_options(table.spec);
    rows.push_back({escape_control_characters(options.name),
                    options.hashed ? "hashed" : fmt::to_string(options.rows), format_dim(options),
                    get_optimizer_name(options.optimizer), fmt::format("{:g}", table.learning_rate),
                    table.partial_load.is_fully_loaded() ? fmt::to_string(table.step_count)
                                                         : "partially loaded",
                    format_byte_count(static_cast<double>(table.byte_count))});
  }
  fmt::print("\n");
  print_table(rows);
}

/// Throws what a client would. `addresses` may be only some of the service's.
void check_service(const std::vector<ShardStatus>& shards,
                   const std::vector<std::string>& addresses, const std::string& ca_file) {
  if (std::ssize(shards) >= shards.front().state.shard_count) check_shard_order(shards, addresses);
  check_instance_ids(shards, addresses);
  std::vector<ShardStatus> later;
  later.reserve(addresses.size());
  for (const std::string& address : addresses)
    later.push_back(request_shard_status(address, ca_file));
  check_no_shard_is_behind(shards, later, addresses);
  for (const ShardStatus& shard : later) {
    for (const TableState& table : shard.state.tables) {
      const TableOptions options = parse_table_options(table.spec);
      table.partial_load.check_fully_loaded(options);
      table.assign_progress.check_usable(options.name, -1);
    }
  }
}

}  // namespace

bool show_status(const std::vector<std::string>& addresses, const std::string& ca_file) {
  std::vector<ShardStatus> shards;
  std::vector<std::string> errors;
  TextTable rows{{"address", "shard", "clients", "tables", "log", "state"}};
  for (const std::string& address : addresses) {
    try {
      shards.push_back(request_shard_status(address, ca_file));
      rows.push_back(format_shard_row(address, shards.back()));
    } catch (const Error& error) {
      rows.push_back({escape_control_characters(address), "-", "-", "-", "-", "no answer"});
      errors.emplace_back(error.what());
    }
  }
  if (errors.empty() && !shards.empty()) {
    if (const auto result = capture_error([&] { check_service(shards, addresses, ca_file); });
        !result) {
      errors.push_back(result.error().message);
      for (auto& row : rows | std::views::drop(1)) row.back() = "unusable";
    }
  }
  print_table(rows);
  if (!shards.empty()) {
    print_workers(shards);
    print_tables(shards.front().state);
  }
  for (const std::string& message : errors)
    fmt::print("\n{}\n", escape_control_characters(message));
  return errors.empty();
}

}  // namespace gradshard::detail::cli
