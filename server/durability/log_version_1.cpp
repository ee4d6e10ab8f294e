#include "server/durability/log_version_1.h"

#include <boost/algorithm/hex.hpp>
#include <cstring>

#include "server/checkpoint/checkpoint_request.h"
#include "server/protocol/checked_json.h"
#include "server/protocol/request.h"

namespace gradshard::detail {
namespace {

using Json = nlohmann::json;

/// The table headers, the payload and the rows follow. Only the payload differs in version 2.
struct Version1Header {
  std::uint8_t operation;
  std::uint8_t takes_mean;
  std::uint8_t flag;
  std::uint8_t is_marked;
  std::int32_t entries;
  std::int32_t text_bytes;
  std::uint32_t unused;
  std::int64_t turn;
};
static_assert(sizeof(Version1Header) == 24);

// Operations 0 to 14 and all statuses have the same numbers in version 2.
constexpr int kVersion1OperationCount = 15;

Reply read_reply(const Json& json) {
  return {{.status = json.at(0),
           .flags = {.user_flag = json.at(1)},
           .next_assign_worker = json.at(2),
           .skipped_row_count = json.at(3)},
          boost::algorithm::unhex(json.at(4).get<std::string>())};
}

Consistency read_consistency(const Json& json) {
  if (json == "sync") return Consistency::sync;
  if (json == "bounded") return Consistency::bounded;
  if (json == "async") return Consistency::async;
  throw_error("consistency must be sync, bounded or async, got {}", json.dump());
}

JobConfig read_job_config(const Json& json) {
  const Json& terms = json.at("terms");
  return {.epoch = json.at("epoch"),
          .options = {.name = terms.at("name"),
                      .worker_count = terms.at("workers"),
                      .consistency = read_consistency(terms.at("consistency")),
                      .staleness = terms.at("staleness")},
          .shard_ids = json.at("roster"),
          .committed_transaction_counts = json.at("settled_turns")};
}

JoinRequest read_join_request(const Json& json) {
  return {.shard_instance_id = json.at("identity"),
          .log_sequence_number = json.at("changes"),
          .epoch = json.at("epoch"),
          .worker_index = json.at("worker"),
          .incarnation = json.at("incarnation")};
}

ShardState read_shard_state(const Json& json) {
  ShardState state{.shard_instance_id = json.at("identity"),
                   .shard_index = json.at("shard"),
                   .shard_count = json.at("shards"),
                   .log_sequence_number = json.at("changes"),
                   .job = read_job_config(json.at("charter")),
                   .is_job_closed = json.at("is_closed")};
  for (const Json& worker : json.at("seats")) {
    state.workers.push_back({.incarnation = worker.at("incarnation"),
                             .last_committed_transaction_id = worker.at("marked"),
                             .last_applied_transaction_id = worker.at("applied"),
                             .step_count = worker.at("steps"),
                             .has_left = worker.at("has_left")});
  }
  for (const Json& table : json.at("tables")) {
    const Json& written = table.at("half_loaded").at("written");
    state.tables.push_back({.spec = table.at("spec"),
                            .learning_rate = table.at("learning_rate"),
                            .step_count = table.at("steps"),
                            .byte_count = table.at("bytes"),
                            .partial_load = {{written.at("rows"), written.at("has_state")}}});
  }
  return state;
}

/// The items are the directory, the manifest, two flags that are set unless empty, and the targets.
std::string upgrade_checkpoint_request(std::string_view text) {
  const std::vector<std::string> items = decode_string_list(text, 4);
  std::vector<int> target_indices;
  for (std::size_t i = 4; i < items.size(); ++i) target_indices.push_back(parse_integer(items[i]));
  return CheckpointRequest{Manifest::parse(items[0], items[1]), target_indices, !items[2].empty(),
                           !items[3].empty()}
      .encode();
}

/// Returns the new payload, and sets what `flag` and `turn` meant for this operation in `header`.
std::string upgrade_payload(const Version1Header& old, std::string_view text,
                            RequestHeader& header) {
  switch (header.operation) {
    case Operation::create_table:
      if (!Json::accept(text)) throw_error("a table's options are not valid JSON");
      return serialize_json(CreateTableRequest{std::string(text)});
    case Operation::assign:
      header.flags.has_more_rows = old.flag != 0;
      return {};
    case Operation::step:
      header.flags.user_flag = old.flag != 0;
      header.flags.use_mean_reduction = old.takes_mean != 0;
      return {};
    case Operation::all_gather:
      if (old.flag == 0) return std::string(text);
      header.operation = Operation::abort;
      return RequestError{Status::out_of_memory, decode_string_list(text, 2)[1]}.encode();
    case Operation::save:
    case Operation::load:
      return upgrade_checkpoint_request(text);
    case Operation::close_job:
      header.transaction_id = 0;
      return serialize_json(CloseJobRequest{old.turn});
    case Operation::open_job:
      return serialize_json(decode_checked_json(text, read_job_config));
    case Operation::join:
      return serialize_json(decode_checked_json(text, read_join_request));
    case Operation::task_result:
      return serialize_json(decode_checked_json(text, read_reply));
    default:
      return {};
  }
}

}  // namespace

LogMetadata decode_version_1_metadata(std::string_view record) {
  return decode_checked_json(record, [](const Json& json) {
    LogMetadata metadata{read_shard_state(json.at("standing")), json.at("snapshot"),
                         read_reply(json.at("joint_reply"))};
    for (const Json& reply : json.at("own_replies"))
      metadata.worker_replies.push_back(reply.is_null() ? std::nullopt
                                                        : std::optional(read_reply(reply)));
    return metadata;
  });
}

std::string upgrade_version_1_request(std::string_view record) {
  Version1Header old{};
  if (record.size() < sizeof old) throw_error("a request is truncated at {} bytes", record.size());
  std::memcpy(&old, record.data(), sizeof old);
  const std::string_view body = record.substr(sizeof old);
  // A request has table headers and rows, or a payload.
  if (old.operation >= kVersion1OperationCount ||
      (old.entries == 0 && old.text_bytes != std::ssize(body))) {
    throw_error("a request with operation {} and {} bytes of payload is malformed", old.operation,
                old.text_bytes);
  }
  RequestHeader header{.operation = static_cast<Operation>(old.operation),
                       .flags = {.is_auto_commit = old.is_marked != 0},
                       .table_count = old.entries,
                       .transaction_id = old.turn};
  const std::string payload = upgrade_payload(old, old.entries == 0 ? body : "", header);
  header.payload_bytes = static_cast<std::int32_t>(payload.size());
  return std::string(reinterpret_cast<const char*>(&header), sizeof header)
      .append(old.entries == 0 ? payload : body);
}

}  // namespace gradshard::detail
