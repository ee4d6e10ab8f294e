#include "tests/support/service_fixture.h"

namespace gradshard {

using namespace detail;

namespace {

ServiceOptions use_free_port(ServiceOptions options) {
  options.listen_address.port = 0;
  return options;
}

ConnectOptions apply_test_limits(ConnectOptions options) {
  options.threads = 1;
  options.timeout = std::min<Timeout>(options.timeout, 60s);
  return options;
}

}  // namespace

ShardThread::ShardThread(ServiceOptions options)
    : service_(use_free_port(std::move(options))),
      service_result_(std::async(std::launch::async, [this] { service_.serve_until_stopped(); })) {}

ShardThread::~ShardThread() {
  if (service_result_.valid()) EXPECT_NO_THROW(stop());
}

RawClient::RawClient(const std::string& address, Access access)
    : BlockingClient(Address::parse(address), {}, 60s) {
  if (access != Access::none) EXPECT_EQ(send_handshake(find_token(access)).payload, "");
}

ShardStatus RawClient::request_status() {
  return parse_json<ShardStatus>(send_request({{Operation::get_status}}).payload);
}

void RawClient::join_as_worker(int worker_index) {
  const ShardState state = request_status().state;
  const JoinRequest join{state.shard_instance_id, 0, state.job.epoch, worker_index,
                         state.workers.at(worker_index).incarnation + 1};
  EXPECT_EQ(send_request({{Operation::join}, serialize_json(join)}).payload, "");
}

Request make_row_request(Operation operation, const Ids& ids, const Floats& values,
                         std::int64_t transaction_id, int table_index) {
  return {.header = {.operation = operation, .transaction_id = transaction_id},
          .tables = {{table_index, Ids(ids), Floats(values), 1}}};
}

void ServiceTest::start_shards(int shard_count, const std::string& options) {
  shards.clear();
  for (int shard = 0; shard < shard_count; ++shard) {
    shards.emplace_back(fmt::format("--shard {}/{} --threads 1 --device {} --checkpoints {} {}",
                                    shard, shard_count, get_device().is_cuda() ? "cuda" : "cpu",
                                    get_path("saved"), options));
  }
}

ServiceTest::Addresses ServiceTest::get_addresses() const {
  Addresses addresses;
  for (const ShardProcess& shard : shards) addresses.push_back(shard.get_address());
  return addresses;
}

Cluster ServiceTest::connect_to_service(const ConnectOptions& options) const {
  return Cluster::connect(get_addresses(), apply_test_limits(options));
}

void run_clients(const std::vector<std::string>& addresses, const ConnectOptions& options,
                 const std::function<void(Cluster&)>& program) {
  std::vector<std::future<void>> worker_results;
  for (ConnectOptions worker_options = options; worker_options.worker < options.workers;
       ++worker_options.worker) {
    worker_results.push_back(std::async(std::launch::async, [&, worker_options] {
      Cluster cluster = Cluster::connect(addresses, apply_test_limits(worker_options));
      program(cluster);
    }));
  }
  for (auto& result : worker_results) result.get();
}

StepReport ServiceTest::add_to_row(Cluster& cluster, const Table& table, std::int64_t row,
                                   float amount) {
  table.push(make_selected_rows({row}, {-amount}, table.rows()));
  return cluster.step();
}

}  // namespace gradshard
