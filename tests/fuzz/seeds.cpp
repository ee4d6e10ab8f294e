#include "tests/fuzz/seeds.h"

#include <gradshard/cluster.h>

#include "core/io/random.h"
#include "server/checkpoint/checkpoint_directory.h"
#include "server/durability/durable_shard.h"
#include "server/engine/table_inspection.h"
#include "server/protocol/request.h"
#include "server/protocol/table_spec.h"
#include "tests/support/programs.h"

namespace gradshard::detail {
namespace {

TableOptions make_dense_table_options() {
  return {.name = "items", .rows = 9, .dim = 2, .optimizer = Adam{}};
}

TableOptions make_hashed_table_options() {
  return {.name = "keys", .dim = 2, .dtype = DType::float16, .hashed = Hashed{2, 1}};
}

/// Returns the requests of a worker of a new job. `logged_only` omits those that are not logged.
std::vector<Request> make_requests(int worker, const JobOptions& job, const Manifest& saved,
                                   bool logged_only) {
  std::vector<Request> requests;
  std::int64_t transaction_id = 0;
  const auto add_request = [&](Operation operation, const std::string& payload = {}) -> Request& {
    if (get_traits(operation).is_transaction) ++transaction_id;
    Request& request = requests.emplace_back(
        RequestHeader{.operation = operation, .transaction_id = transaction_id}, payload);
    request.header.flags.is_auto_commit = transaction_id > 1;
    return request;
  };
  const auto add_row_request = [&](Operation operation) {
    Request& request = add_request(operation);
    const std::int64_t row_count = operation == Operation::pull ? 0 : 2;
    request.tables.push_back({0, std::vector<std::int64_t>{1, 4 + worker},
                              Tensor(std::vector<float>(row_count * 2, 1), {row_count, 2}), 0.5});
  };
  if (worker == 0) {
    add_request(Operation::close_job, serialize_json(CloseJobRequest{}));
    add_request(Operation::open_job, serialize_json(JobConfig{1, job, {0}}));
  }
  add_request(Operation::join, serialize_json(JoinRequest{0, 0, 1, worker, 1}));
  add_request(
      Operation::create_table,
      serialize_json(CreateTableRequest{serialize_table_options(make_dense_table_options())}));
  add_request(
      Operation::create_table,
      serialize_json(CreateTableRequest{serialize_table_options(make_hashed_table_options())}));
  add_row_request(Operation::step);
  add_request(Operation::commit);
  if (logged_only) return requests;
  add_row_request(Operation::pull);
  add_row_request(Operation::assign);
  add_row_request(Operation::compute_norms);
  add_request(Operation::inspect_table, InspectionRequest{1, 0, 1}.encode());
  add_request(Operation::all_gather, encode_string_list({"barrier", "note"}));
  add_request(Operation::abort, RequestError{Status::out_of_memory, "full"}.encode());
  add_request(Operation::get_status);
  for (const DirectoryOperation operation : {DirectoryOperation::open, DirectoryOperation::list})
    add_request(Operation::checkpoint_directory, encode_directory_request(operation, "saved"));
  add_request(Operation::load, CheckpointRequest{saved, {0, 1}}.encode());
  add_request(Operation::checkpoint_directory,
              encode_directory_request(DirectoryOperation::begin_save, "new", {"1"}));
  add_request(Operation::save, CheckpointRequest{saved}.encode());
  add_request(Operation::leave);
  return requests;
}

std::string serialize_request(Context& context, const Request& request) {
  std::string bytes;
  for (const Tensor& part : encode_request(context, request))
    bytes.append(static_cast<const char*>(part.raw()), part.bytes());
  return bytes;
}

}  // namespace

std::vector<std::string> make_seeds(const Path& directory) {
  Cluster cluster = Cluster::local({.threads = 1});
  cluster.table(make_dense_table_options());
  cluster.table(make_hashed_table_options()).assign(std::vector{7}, std::vector{1.F, 2.F});
  cluster.save(directory / "saved");
  Manifest saved = Manifest::read(directory / "saved");
  saved.directory = "saved";
  const std::string manifest = saved.serialize_json();
  std::vector seeds{static_cast<char>(InputKind::manifest) +
                    manifest.substr(manifest.find('\n') + 1)};

  Workspace workspace(1);
  Context& context = workspace.context();
  for (const JobOptions& job : {JobOptions{"", 2}, JobOptions{"a", 2, Consistency::bounded, 1}}) {
    std::string sessions(1, static_cast<char>(InputKind::sessions));
    const Path data = directory / generate_unique_name();
    DurableShard shard(context, {.data_directory = data});
    for (const int worker : {0, 1}) {
      for (const Request& request : make_requests(worker, job, saved, false))
        sessions += serialize_request(context, request);
      sessions += kSeparator;
      for (const Request& request : make_requests(worker, job, saved, true))
        std::ignore = shard.execute_request(worker, request);
    }
    shard.sync_log();

    std::string records(1, static_cast<char>(InputKind::log_records));
    WriteAheadLog(data / "log").replay_records([&](int worker, std::string_view bytes) {
      records.append(1, static_cast<char>(worker)).append(bytes).append(kSeparator);
    });
    seeds.insert(seeds.end(),
                 {sessions, records, static_cast<char>(InputKind::log) + read_file(data / "log")});
  }
  copy_file(Path(GRADSHARD_FIXTURES) / "service-v1-two-shards/shard-0/log", directory / "old-log");
  bool is_first = true;
  WriteAheadLog(directory / "old-log").replay_records([&](int, std::string_view record) {
    const InputKind kind = std::exchange(is_first, false) ? InputKind::version_1_metadata
                                                          : InputKind::version_1_request;
    seeds.push_back(static_cast<char>(kind) + std::string(record));
  });
  return seeds;
}

}  // namespace gradshard::detail
