#include "server/protocol/shard_state.h"

#include <boost/algorithm/hex.hpp>
#include <tuple>

#include "core/embedding/placement.h"
#include "server/protocol/checked_json.h"
#include "server/protocol/table_checks.h"

namespace gradshard {

NLOHMANN_JSON_SERIALIZE_ENUM(Consistency, {{Consistency::sync, "sync"},
                                           {Consistency::bounded, "bounded"},
                                           {Consistency::async, "async"}})

}  // namespace gradshard

namespace gradshard::detail {
namespace {

using Json = nlohmann::json;
using std::pair;
using std::tuple;

// These keys are stored in logs. Never rename one.
template <class Message>
constexpr auto kFields = nullptr;
template <>
constexpr auto kFields<JobOptions> =
    tuple{pair{"name", &JobOptions::name}, pair{"worker_count", &JobOptions::worker_count},
          pair{"consistency", &JobOptions::consistency}, pair{"staleness", &JobOptions::staleness}};
template <>
constexpr auto kFields<JobConfig> =
    tuple{pair{"epoch", &JobConfig::epoch}, pair{"options", &JobConfig::options},
          pair{"shard_ids", &JobConfig::shard_ids},
          pair{"committed_transaction_counts", &JobConfig::committed_transaction_counts},
          pair{"step_counts", &JobConfig::step_counts}};
template <>
constexpr auto kFields<SuspendedJob::TableRate> =
    tuple{pair{"table_index", &SuspendedJob::TableRate::table_index},
          pair{"learning_rate", &SuspendedJob::TableRate::learning_rate}};
template <>
constexpr auto kFields<SuspendedJob> =
    tuple{pair{"options", &SuspendedJob::options}, pair{"step_counts", &SuspendedJob::step_counts},
          pair{"learning_rates", &SuspendedJob::learning_rates}};
template <>
constexpr auto kFields<WorkerState> =
    tuple{pair{"incarnation", &WorkerState::incarnation},
          pair{"last_committed_transaction_id", &WorkerState::last_committed_transaction_id},
          pair{"last_applied_transaction_id", &WorkerState::last_applied_transaction_id},
          pair{"step_count", &WorkerState::step_count},
          pair{"has_left", &WorkerState::has_left},
          pair{"is_rejoin_expected", &WorkerState::is_rejoin_expected},
          pair{"barrier_count", &WorkerState::barrier_count},
          pair{"is_past_last_barrier", &WorkerState::is_past_last_barrier}};
template <>
constexpr auto kFields<LoadExtent> =
    tuple{pair{"row_count", &LoadExtent::row_count},
          pair{"has_optimizer_state", &LoadExtent::has_optimizer_state}};
template <>
constexpr auto kFields<PartialLoadState> =
    std::make_tuple(pair{"written", &PartialLoadState::written});
template <>
constexpr auto kFields<AssignProgress> =
    tuple{pair{"active_row_counts", &AssignProgress::active_row_counts},
          pair{"interrupted_row_count", &AssignProgress::interrupted_row_count},
          pair{"has_initial_weights", &AssignProgress::has_initial_weights}};
template <>
constexpr auto kFields<TableState> = tuple{pair{"spec", &TableState::spec},
                                           pair{"learning_rate", &TableState::learning_rate},
                                           pair{"step_count", &TableState::step_count},
                                           pair{"byte_count", &TableState::byte_count},
                                           pair{"partial_load", &TableState::partial_load},
                                           pair{"assign_progress", &TableState::assign_progress}};
template <>
constexpr auto kFields<ShardState> =
    tuple{pair{"shard_instance_id", &ShardState::shard_instance_id},
          pair{"shard_index", &ShardState::shard_index},
          pair{"shard_count", &ShardState::shard_count},
          pair{"log_sequence_number", &ShardState::log_sequence_number},
          pair{"job", &ShardState::job},
          pair{"is_job_closed", &ShardState::is_job_closed},
          pair{"workers", &ShardState::workers},
          pair{"tables", &ShardState::tables}};
template <>
constexpr auto kFields<StatusRequest> =
    tuple{pair{"first_table_index", &StatusRequest::first_table_index},
          pair{"includes_workers", &StatusRequest::includes_workers}};
template <>
constexpr auto kFields<ShardStatus> =
    tuple{pair{"state", &ShardStatus::state},
          pair{"table_count", &ShardStatus::table_count},
          pair{"is_read_only", &ShardStatus::is_read_only},
          pair{"max_request_bytes", &ShardStatus::max_request_bytes},
          pair{"log_bytes", &ShardStatus::log_bytes},
          pair{"client_count", &ShardStatus::client_count},
          pair{"connected_workers", &ShardStatus::connected_workers},
          pair{"awaited_workers", &ShardStatus::awaited_workers},
          pair{"last_prepared_transaction_ids", &ShardStatus::last_prepared_transaction_ids},
          pair{"active_task", &ShardStatus::active_task},
          pair{"rejected_step_counts", &ShardStatus::rejected_step_counts}};
template <>
constexpr auto kFields<JoinRequest> =
    tuple{pair{"shard_instance_id", &JoinRequest::shard_instance_id},
          pair{"log_sequence_number", &JoinRequest::log_sequence_number},
          pair{"epoch", &JoinRequest::epoch},
          pair{"worker_index", &JoinRequest::worker_index},
          pair{"incarnation", &JoinRequest::incarnation},
          pair{"is_first_join", &JoinRequest::is_first_join}};
template <>
constexpr auto kFields<CloseJobRequest> = std::make_tuple(pair{"epoch", &CloseJobRequest::epoch});
template <>
constexpr auto kFields<CreateTableRequest> = tuple{
    pair{"spec", &CreateTableRequest::spec}, pair{"table_index", &CreateTableRequest::table_index}};
template <>
constexpr auto kFields<LogMetadata> =
    tuple{pair{"state", &LogMetadata::state},
          pair{"snapshot", &LogMetadata::snapshot},
          pair{"collective_reply", &LogMetadata::collective_reply},
          pair{"worker_replies", &LogMetadata::worker_replies},
          pair{"required_features", &LogMetadata::required_features},
          pair{"suspended_jobs", &LogMetadata::suspended_jobs}};

template <class Message>
concept HasFields = !std::is_null_pointer_v<decltype(kFields<Message>)>;

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): the library finds them by argument-dependent lookup
template <HasFields Message>
void to_json(Json& json, const Message& message) {
  std::apply([&](auto... field) { ((json[field.first] = message.*field.second), ...); },
             kFields<Message>);
}

template <HasFields Message>
void from_json(const Json& json, Message& message) {
  std::apply([&](auto... field) { (json.at(field.first).get_to(message.*field.second), ...); },
             kFields<Message>);
}

void to_json(Json& json, const Reply& reply) {
  const ReplyHeader& header = reply.header;
  json = {{"status", header.status},
          {"user_flag", bool{header.flags.user_flag}},
          {"is_aborted", bool{header.flags.is_aborted}},
          {"next_assign_worker", header.next_assign_worker},
          {"skipped_row_count", header.skipped_row_count},
          {"payload", boost::algorithm::hex_lower(reply.payload)}};
}

void from_json(const Json& json, Reply& reply) {
  reply = {{.status = json.at("status"),
            .flags = {.user_flag = json.at("user_flag"), .is_aborted = json.at("is_aborted")},
            .next_assign_worker = json.at("next_assign_worker"),
            .skipped_row_count = json.at("skipped_row_count")},
           boost::algorithm::unhex(json.at("payload").get<std::string>())};
}

void to_json(Json& json, const std::optional<Reply>& reply) {
  if (reply) json = *reply;
}

void from_json(const Json& json, std::optional<Reply>& reply) {
  if (!json.is_null()) reply = json.get<Reply>();
}
// NOLINTEND(misc-use-internal-linkage)

template <class Message>
std::string serialize_json(const Message& message) {
  return Json(message).dump();
}

template <class Message>
Message parse_json(std::string_view text) {
  return decode_checked_json(text, [](const Json& json) { return json.get<Message>(); });
}

#define GRADSHARD_JSON_MESSAGE(Message)                \
  template std::string serialize_json(const Message&); \
  template Message parse_json(std::string_view)
GRADSHARD_JSON_MESSAGE(CloseJobRequest);
GRADSHARD_JSON_MESSAGE(CreateTableRequest);
GRADSHARD_JSON_MESSAGE(JobConfig);
GRADSHARD_JSON_MESSAGE(JoinRequest);
GRADSHARD_JSON_MESSAGE(LogMetadata);
GRADSHARD_JSON_MESSAGE(Reply);
GRADSHARD_JSON_MESSAGE(ShardStatus);
GRADSHARD_JSON_MESSAGE(StatusRequest);

void JobOptions::validate() const {
  check_name("a job", name, 0);
  if (worker_count < 1 || worker_count >= Placement::kMaxShardCount)
    throw_error("workers must be from 1 to {}, got {}", Placement::kMaxShardCount - 1,
                worker_count);
  if (consistency == Consistency::bounded && staleness < 1)
    throw_error("bounded consistency requires a staleness of at least 1, got {}", staleness);
  if (consistency != Consistency::bounded && staleness != 0)
    throw_error("staleness={} requires bounded consistency, got {}", staleness,
                to_string(consistency));
}

std::string JobOptions::to_description() const {
  return fmt::format("{} ({} worker{}, {}{})",
                     name.empty() ? "an unnamed job" : "job '" + name + "'", worker_count,
                     worker_count == 1 ? "" : "s", to_string(consistency),
                     staleness > 0 ? fmt::format(" by {}", staleness) : "");
}

}  // namespace gradshard::detail
