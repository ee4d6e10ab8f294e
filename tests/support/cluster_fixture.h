#pragma once

#include <functional>
#include <string>

#include "tests/support/device_fixture.h"

namespace gradshard {

/// If `server_count` is 0, every worker holds a shard.
struct RankCounts {
  int worker_count = 1;
  int server_count = 0;
};

/// A test that runs clusters on the transport of its parameter. On every transport, worker 0
/// shares the test's variables.
class ClusterTest : public DeviceTest {
 protected:
  using Program = std::function<void(Cluster&)>;

  static bool is_on_mpi() { return GetParam().transport == TestTransport::mpi; }
  static bool is_on_service() { return GetParam().transport == TestTransport::service; }

  /// Runs `program` on each worker, and `serve` on each dedicated server.
  static void run_cluster(const RankCounts& ranks, const Program& program,
                          ClusterOptions options = {});
  /// Runs `program` three times: with 0, 1 and 3 dedicated servers.
  static void run_with_one_worker(const Program& program);
  static void run_with_two_workers(const Program& program);

  /// Returns options for a zero-initialized table on the test's device. Its optimizer is SGD with
  /// learning rate 1, so each weight is the negated sum of its gradients.
  static TableOptions make_sgd_table_options(std::int64_t row_count, std::int64_t dim = 1,
                                             const std::string& name = "items");

  static Floats read_rows(const Table& table, const Ids& ids);
  static Floats read_all_rows(const Table& table);
};

/// Instantiates `TRANSPORT/Suite.Test/DEVICE` for each of one to three TestTransport enumerators.
/// The `mpi` instances exist only under mpirun, so a suite may have no instance without it.
#define INSTANTIATE_ON_TRANSPORTS(Suite, devices, transport, ...) \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);           \
  INSTANTIATE_WITH_PREFIX(transport, Suite, devices, transport)   \
  __VA_OPT__(; INSTANTIATE_SECOND_TRANSPORT(Suite, devices, __VA_ARGS__))
#define INSTANTIATE_SECOND_TRANSPORT(Suite, devices, transport, ...) \
  INSTANTIATE_WITH_PREFIX(transport, Suite, devices, transport)      \
  __VA_OPT__(; INSTANTIATE_WITH_PREFIX(__VA_ARGS__, Suite, devices, __VA_ARGS__))

/// Adds `sockets/Suite.Test/cpu`. GPU rows take the same staging path there as between threads.
#define INSTANTIATE_ON_SOCKETS(Suite) INSTANTIATE_WITH_PREFIX(sockets, Suite, kCpuOnly, sockets)

}  // namespace gradshard
