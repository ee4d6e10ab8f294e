#include "server/protocol/operation.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <array>
#include <utility>

namespace gradshard::detail {

const OperationTraits& get_traits(Operation operation) {
  static constexpr std::array<OperationTraits, kOperationCount> kTraits{{
      {.name = "close"},
      {.name = "table"},
      {.name = "assign", .has_tables = true, .is_transaction = true},
      {.name = "lookup", .has_tables = true, .is_read_only = true},
      {.name = "step", .has_tables = true, .is_transaction = true},
      {.name = "save, load or barrier", .is_transaction = true},
      {.name = "save", .is_transaction = true},
      {.name = "load", .is_transaction = true},
      {.name = "commit"},
      {.name = "get_status", .is_read_only = true},
      {.name = "close_job"},
      {.name = "open_job"},
      {.name = "join", .is_read_only = true},
      {.name = "checkpoint_directory"},
      {.name = "task_result"},
      {.name = "abort", .is_transaction = true},
      {.name = "continue_task"},
      {.name = "cancel_task"},
      {.name = "barrier"},
      {.name = "assign", .has_tables = true, .is_transaction = true},
      {.name = "compute_push_norms", .has_tables = true, .is_transaction = true},
      {.name = "list_keys or read_step_count", .is_read_only = true},
      {.name = "erase_keys", .has_tables = true, .is_transaction = true},
      {.name = "assign_key_counters", .has_tables = true, .is_transaction = true},
      {.name = "set_step_count", .has_tables = true, .is_transaction = true},
  }};
  return kTraits.at(std::to_underlying(operation));
}

std::string describe_call(Operation operation, std::span<const std::string> table_names) {
  const char* name = get_traits(operation).name;
  if (table_names.empty()) return name;
  return fmt::format("{} on '{}'", name, fmt::join(table_names, "', '"));
}

std::string describe_ranks(std::span<const int> ranks, std::string_view noun) {
  return fmt::format("{}{} {}", noun, ranks.size() == 1 ? "" : "s", fmt::join(ranks, ", "));
}

}  // namespace gradshard::detail
