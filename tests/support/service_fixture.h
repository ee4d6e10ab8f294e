#pragma once

#include <deque>
#include <future>
#include <memory>

#include "server/service/blocking_client.h"
#include "server/service/service.h"
#include "tests/support/checkpoint_fixture.h"
#include "tests/support/processes.h"

namespace gradshard {

using namespace std::chrono_literals;

/// A shard that a thread of this process serves on a free port.
class ShardThread {
 public:
  explicit ShardThread(detail::ServiceOptions options = {});
  ShardThread(const ShardThread&) = delete;
  ShardThread& operator=(const ShardThread&) = delete;
  ~ShardThread();

  std::string get_address() const { return service_.get_address().to_string(); }
  /// Rethrows the exception that stopped the service earlier, if any.
  void stop() {
    service_.request_stop();
    service_result_.get();
  }

 private:
  detail::Service service_;
  std::future<void> service_result_;
};

/// A client that sends raw protocol messages, including those that the library never sends.
class RawClient : public detail::BlockingClient {
 public:
  /// Authenticates with the user's token for `access`, unless `access` is `none`.
  explicit RawClient(const std::string& address, detail::Access access = detail::Access::write);

  detail::ShardStatus request_status();
  /// Joins the current job, which fences the previous worker with that index.
  void join_as_worker(int worker_index);
};

/// Returns a request for one table of dim 1, with learning rate 1.
detail::Request make_row_request(detail::Operation operation, const Ids& ids,
                                 const Floats& values = {}, std::int64_t transaction_id = 0,
                                 int table_index = 0);

/// Runs `program` on a thread for each worker of `options`.
void run_clients(const std::vector<std::string>& addresses, const ConnectOptions& options,
                 const std::function<void(Cluster&)>& program);

class ServiceTest : public CheckpointTest {
 protected:
  using Addresses = std::vector<std::string>;

  /// Starts shard processes that share one checkpoint directory.
  void start_shards(int shard_count, const std::string& options = "");
  Addresses get_addresses() const;
  /// Limits `options.timeout` to 60 s.
  Cluster connect_to_service(const ConnectOptions& options = {}) const;
  void run_workers(const ConnectOptions& options, const Program& program) const {
    run_clients(get_addresses(), options, program);
  }
  /// Runs a step that adds `amount` to `row`. The table must use SGD with rate 1, and have dim 1.
  static StepReport add_to_row(Cluster& cluster, const Table& table, std::int64_t row,
                               float amount);

  std::deque<ShardProcess> shards;
};

}  // namespace gradshard
