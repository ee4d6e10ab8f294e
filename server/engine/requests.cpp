#include "server/engine/requests.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "server/engine/gradient_norm.h"
#include "server/engine/table_inspection.h"
#include "server/protocol/shard_state.h"
#include "server/protocol/table_checks.h"

namespace gradshard::detail {
namespace {

void validate_ids(const Tensor& ids, const TableOptions& table, const ShardEngine& engine) {
  const Placement placement = engine.get_placement();
  const bool is_hashed = table.hashed.has_value();
  std::uint64_t previous = 0;
  for (std::size_t position = 0;
       const std::int64_t id : std::span(ids.data<std::int64_t>(), ids.numel())) {
    const auto reject = [&](std::string_view reason) {
      throw_error("table '{}': id {} at position {} {}", table.name, id, position, reason);
    };
    if (!is_hashed && !is_index_in_range(id, table.rows))
      reject(fmt::format("is outside its {} rows", table.rows));
    const std::uint64_t sort_key = is_hashed ? hash_key(id) : id;
    if (std::exchange(previous, sort_key) >= sort_key && position > 0)
      reject("is not in ascending order");
    const int owner = is_hashed ? placement.get_shard_of_key(id) : placement.get_shard(id);
    if (owner != engine.get_shard_index()) reject(fmt::format("belongs to shard {}", owner));
    ++position;
  }
}

std::string get_call_name(const Request& all_gather) {
  return decode_string_list(all_gather.payload).at(0);
}

/// Whether its parameters for the tables are arguments of the call, and not of one worker.
bool has_shared_parameters(Operation operation) {
  return operation == Operation::compute_norms || operation == Operation::set_step_count;
}

bool is_same_call(const Request& request, const Request& other) {
  const Operation operation = request.header.operation;
  if (operation != other.header.operation) return false;
  if (operation == Operation::all_gather) return get_call_name(request) == get_call_name(other);
  if (operation == Operation::step) {  // Workers may push to different tables.
    return request.header.flags.use_mean_reduction == other.header.flags.use_mean_reduction &&
           request.header.gradient_scale == other.header.gradient_scale;
  }
  const bool can_payloads_differ =
      get_traits(operation).has_tables && !has_shared_parameters(operation);
  return (can_payloads_differ || request.payload == other.payload) &&
         request.header.flags.selects_optimizer_state ==
             other.header.flags.selects_optimizer_state &&
         std::ranges::equal(request.tables, other.tables, {}, &TableRows::table_index,
                            &TableRows::table_index);
}

std::string describe_different_calls(ShardEngine& engine, std::span<const Request> requests) {
  std::map<std::string, std::vector<int>> ranks_by_call;
  for (int rank = 0; rank < std::ssize(requests); ++rank)
    ranks_by_call[describe_request(engine, requests[rank])].push_back(rank);
  std::vector<std::string> calls;
  calls.reserve(ranks_by_call.size());
  for (const auto& [call, ranks] : ranks_by_call)
    calls.push_back(fmt::format("{} called {}", describe_ranks(ranks), call));
  std::ranges::sort(calls);
  return fmt::format("the workers' calls differ: {}", fmt::join(calls, "; "));
}

Reply check_step_settings(ShardEngine& engine, std::span<const Request> requests) {
  struct Push {
    int table_index;
    int rank;
    double learning_rate;
    std::optional<double> beta1;
  };
  if (requests.size() == 1) return {};
  auto pushes = engine.get_context().make_vector<Push>();
  for (int rank = 0; rank < std::ssize(requests); ++rank) {
    for (std::size_t i = 0; const TableRows& rows : requests[rank].tables)
      pushes.push_back(
          {rows.table_index, rank, rows.learning_rate, get_step_beta1(requests[rank], i++)});
  }
  std::ranges::sort(pushes, {},
                    [](const Push& push) { return std::pair(push.table_index, push.rank); });
  for (const Push* first = pushes.data(); const Push& push : pushes) {
    if (push.table_index != first->table_index) first = &push;
    if (push.learning_rate == first->learning_rate && push.beta1 == first->beta1) continue;
    const TableOptions& table = engine.get_table(push.table_index).get_options();
    const bool has_same_rate = push.learning_rate == first->learning_rate;
    const auto get_value = [&](const Push& source) {
      return has_same_rate ? source.beta1.value_or(get_adam(table).beta1) : source.learning_rate;
    };
    if (get_value(push) == get_value(*first)) continue;
    return Reply::format_error(Status::mismatch,
                               "the {} of table '{}' differ: rank {} has {}, rank {} has {}",
                               has_same_rate ? "beta1 values" : "learning rates", table.name,
                               first->rank, get_value(*first), push.rank, get_value(push));
  }
  return {};
}

void validate_table_parameters(const Request& request) {
  const char* name = get_traits(request.header.operation).name;
  const std::size_t expected_bytes = sizeof(std::int64_t) * request.tables.size();
  if (request.payload.empty()) return;
  const bool has_beta1_values =
      request.header.operation == Operation::step && request.payload.size() == 2 * expected_bytes;
  if (request.payload.size() != expected_bytes && !has_beta1_values)
    throw_error("invalid {} request: payload_bytes must be 0 or {}, got {}", name, expected_bytes,
                request.payload.size());
  std::int64_t max_value = INT64_MAX;
  if (request.header.operation == Operation::set_step_count) max_value = kMaxTableStepCount;
  if (request.header.operation == Operation::compute_norms)
    max_value = std::to_underlying(NormOrder::l2);
  for (std::size_t i = 0; i < request.tables.size(); ++i) {
    const std::int64_t value = get_table_parameter(request.payload, i);
    if (value < 0)
      throw_error("invalid {} request: a count in its payload is negative: {}", name, value);
    if (value > max_value)
      throw_error("invalid {} request: a value in its payload must be at most {}, got {}", name,
                  max_value, value);
  }
}

/// Whether it is a round of a call that sends one table's rows in chunks.
bool is_chunked(Operation operation) {
  return operation == Operation::assign || operation == Operation::reserve_keys ||
         operation == Operation::erase_keys || operation == Operation::assign_key_counters;
}

void check_table_supports_request(const TableOptions& table, const RequestHeader& header) {
  const char* name = get_traits(header.operation).name;
  if (is_chunked(header.operation) && header.operation != Operation::assign && !table.hashed)
    throw_error("invalid {} request: table '{}' is not hashed", name, table.name);
  if (header.flags.selects_optimizer_state && get_optimizer_state_dim(table) == 0)
    throw_error("invalid {} request: table '{}' has no optimizer state", name, table.name);
}

UpdateKind get_update_kind(const RequestHeader& header) {
  switch (header.operation) {
    case Operation::step:
      return UpdateKind::step;
    case Operation::reserve_keys:
      return UpdateKind::reserve_keys;
    case Operation::assign_key_counters:
      return UpdateKind::assign_key_counters;
    case Operation::erase_keys:
      return UpdateKind::erase_keys;
    case Operation::compute_norms:
      return UpdateKind::compute_norms;
    default:
      return header.flags.selects_optimizer_state ? UpdateKind::assign_optimizer_state
                                                  : UpdateKind::assign;
  }
}

Reply set_table_step_counts(ShardEngine& engine, const Request& request) {
  for (std::size_t i = 0; const TableRows& rows : request.tables)
    engine.get_table(rows.table_index)
        .get_optimizer()
        .set_step_count(engine.get_context(), get_table_parameter(request.payload, i++));
  return {};
}

std::string describe_inspection(ShardEngine& engine, const InspectionRequest& request) {
  return fmt::format("{} on '{}'", request.partition_count == 0 ? "read_step_count" : "list_keys",
                     engine.get_table(request.table_index).get_options().name);
}

Reply gather_payloads(const ShardEngine& engine, std::span<const Request> requests) {
  if (engine.get_shard_index() > 0) return {};
  std::vector<std::string> payloads;
  for (const Request& request : requests)
    payloads.push_back(decode_string_list(request.payload).at(1));
  return {.payload = encode_string_list(payloads)};
}

}  // namespace

std::string describe_request(ShardEngine& engine, const Request& request) {
  const RequestHeader& header = request.header;
  if (header.operation == Operation::all_gather) return get_call_name(request);
  if (header.operation == Operation::create_table)
    return "table " + parse_json<CreateTableRequest>(request.payload).spec;
  if (header.operation == Operation::inspect_table)
    return describe_inspection(engine, InspectionRequest::decode(request.payload));
  std::vector<std::string> names;
  names.reserve(request.tables.size());
  for (const TableRows& rows : request.tables)
    names.push_back(engine.get_table(rows.table_index).get_options().name);
  std::string call = describe_call(header.operation, names);
  if (header.flags.selects_optimizer_state) call += " for the optimizer state";
  if (has_shared_parameters(header.operation)) {
    const std::int64_t value = get_table_parameter(request.payload, 0);
    const bool is_infinity = header.operation == Operation::compute_norms &&
                             value == std::to_underlying(NormOrder::infinity);
    call += " with " + (is_infinity ? "inf" : std::to_string(value));
  }
  if (header.flags.use_mean_reduction) call += " with the mean";
  if (header.gradient_scale != 1) call += fmt::format(" scaled by {}", header.gradient_scale);
  return call;
}

void validate_rows(ShardEngine& engine, const Request& request, int worker_count) {
  const Operation operation = request.header.operation;
  const char* name = get_traits(operation).name;
  // A load may leave a `set_step_count` without its table.
  if ((is_chunked(operation) && request.tables.size() != 1) ||
      (operation == Operation::set_step_count && request.tables.size() > 1))
    throw_error("invalid {} request: expected 1 table, got {}", name, request.tables.size());
  validate_table_parameters(request);
  if (!std::isfinite(request.header.gradient_scale))
    throw_error("invalid request: gradient_scale must be finite, got {}",
                request.header.gradient_scale);
  std::int64_t row_count = 0;
  std::size_t position = 0;
  for (int previous_index = -1; const TableRows& rows : request.tables) {
    const TableOptions& table = engine.get_table(rows.table_index).get_options();
    check_table_supports_request(table, request.header);
    validate_ids(rows.ids, table, engine);
    if (!has_gradients(operation)) continue;
    if (operation == Operation::step) check_learning_rate(table, rows.learning_rate);
    if (const auto beta1 = get_step_beta1(request, position++)) check_beta1(table, *beta1);
    if (rows.table_index <= std::exchange(previous_index, rows.table_index))
      throw_error("invalid {} request: table '{}' is not in ascending order", name, table.name);
    row_count += rows.ids.numel();
  }
  if (row_count > kMaxIdCount / worker_count)
    throw_error("each of {} workers can send a shard at most {} rows in a step, got {}",
                worker_count, kMaxIdCount / worker_count, row_count);
}

Reply check_collective_call(ShardEngine& engine, std::span<const Request> requests) {
  for (const Request& request : requests) {
    if (request.header.operation != Operation::abort) continue;
    Reply reply = Reply::from_error(RequestError::decode(request.payload));
    reply.header.flags.is_aborted = true;
    return reply;
  }
  const Request& first = requests.front();
  const auto matches_first = [&](const Request& other) { return is_same_call(first, other); };
  if (!std::ranges::all_of(requests.subspan(1), matches_first))
    return Reply::from_error({Status::mismatch, describe_different_calls(engine, requests)});
  return first.header.operation == Operation::step ? check_step_settings(engine, requests)
                                                   : Reply{};
}

bool can_exceed_capacity(ShardEngine& engine, const Request& request) {
  return std::ranges::any_of(request.tables, [&](const TableRows& rows) {
    return engine.get_table(rows.table_index).get_index().can_grow();
  });
}

UpdateBatch make_update_batch(Context& context, const Request& request, int worker_count) {
  const RequestHeader& header = request.header;
  const float mean_scale =
      header.flags.use_mean_reduction ? 1.F / static_cast<float>(worker_count) : 1.F;
  UpdateBatch batch{context.make_vector<TableUpdate>(), get_update_kind(header),
                    header.gradient_scale * mean_scale};
  if (header.operation == Operation::set_step_count) return batch;
  batch.tables.reserve(request.tables.size());
  for (const TableRows& rows : request.tables)
    batch.tables.push_back({rows.table_index, rows.learning_rate, rows.ids, {rows.values}});
  if (batch.kind == UpdateKind::step && !request.payload.empty()) {
    for (std::size_t i = 0; TableUpdate& update : batch.tables) {
      update.rejected_step_count = get_table_parameter(request.payload, i);
      update.beta1 = get_step_beta1(request, i++);
    }
  }
  return batch;
}

std::int64_t get_assign_row_count(std::span<const Request> requests) {
  std::int64_t row_count = 0;
  for (const Request& request : requests)
    row_count = std::max(row_count, get_table_parameter(request.payload, 0));
  return row_count;
}

std::int64_t estimate_assign_bytes(ShardEngine& engine, const Request& request) {
  constexpr std::int64_t kMaxBytes = std::int64_t{1} << 60;
  const TableOptions& table = engine.get_table(request.tables.at(0).table_index).get_options();
  const std::int64_t row_bytes = get_wire_format(table, request.header).get_row_and_id_bytes();
  const std::int64_t row_count =
      std::min(get_table_parameter(request.payload, 0), kMaxBytes / row_bytes);
  const std::int64_t bytes = engine.get_placement().get_slot_count(row_count) * row_bytes;
  return bytes + bytes / 8;  // For headers, and for ids that are spread unevenly.
}

Reply apply_requests(ShardEngine& engine, std::span<const Request> requests,
                     std::span<const PreparedBatch> batches, FunctionRef<void()> wait_for_rows) {
  const Operation operation = requests.front().header.operation;
  if (operation == Operation::all_gather) return gather_payloads(engine, requests);
  if (operation != Operation::step) wait_for_rows();
  if (operation == Operation::set_step_count)
    return set_table_step_counts(engine, requests.front());
  if (operation == Operation::compute_norms) {
    const auto order = static_cast<NormOrder>(get_table_parameter(requests.front().payload, 0));
    return capture_reply(
        [&] { return Reply{.payload = compute_shard_norms(engine, batches, order)}; });
  }
  if (operation == Operation::reserve_keys && get_assign_row_count(requests) == 0)
    engine.get_capacity().release_keys(requests.front().tables.front().table_index);
  const StepStatus status =
      engine.apply_batches(batches).read_status(engine.get_context(), wait_for_rows);
  ReplyHeader reply{.skipped_row_count = status.skipped_row_count};
  for (int worker = 0; worker < std::ssize(requests); ++worker) {
    const RequestFlags flags = requests[worker].header.flags;
    reply.flags.user_flag |= flags.user_flag;
    if (flags.has_more_rows && reply.next_assign_worker < 0) reply.next_assign_worker = worker;
  }
  return {reply};
}

}  // namespace gradshard::detail
