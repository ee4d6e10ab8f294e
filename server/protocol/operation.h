#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace gradshard::detail {

/// The numbers are stored in logs. docs/protocol.md defines each operation, and lists the numbers
/// that are reserved.
enum class Operation : std::uint8_t {
  leave = 0,
  create_table = 1,
  assign = 2,
  pull = 3,
  step = 4,
  all_gather = 5,
  save = 6,
  load = 7,
  commit = 8,
  get_status = 9,
  close_job = 10,
  open_job = 11,
  join = 12,
  checkpoint_directory = 13,
  task_result = 14,
  abort = 15,
  continue_task = 16,
  cancel_task = 17,
  repeat_barrier = 18,
  reserve_keys = 19,
  compute_norms = 20,
  inspect_table = 21,
  erase_keys = 22,
  assign_key_counters = 23,
  set_step_count = 24,
};
inline constexpr int kOperationCount = 25;

/// The call name of the `all_gather` that is a barrier.
inline constexpr const char* kBarrierName = "barrier";
/// The reply to a `repeat_barrier`, if the worker must not wait at that barrier again.
inline constexpr const char* kBarrierPassed = "passed";

struct OperationTraits {
  const char* name;             ///< For messages: the user's call, if there is one.
  bool has_tables = false;      ///< Whether its request has rows.
  bool is_transaction = false;  ///< Whether a session prepares it, and then commits it.
  bool is_read_only = false;    ///< Whether the read-only token allows it.
};
const OperationTraits& get_traits(Operation operation);

/// Whether the rows of its request are gradients.
inline bool has_gradients(Operation operation) {
  return operation == Operation::step || operation == Operation::compute_norms;
}

/// Such as "lookup on 'users', 'items'".
std::string describe_call(Operation operation, std::span<const std::string> table_names);
/// Such as "rank 3" or "ranks 1, 4".
std::string describe_ranks(std::span<const int> ranks, std::string_view noun = "rank");

}  // namespace gradshard::detail
