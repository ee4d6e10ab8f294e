#include "tests/support/cluster_fixture.h"

#include <gradshard/mpi.h>

#include <chrono>
#include <numeric>
#include <thread>

#include "tests/support/service_fixture.h"
#include "tests/support/thread_rendezvous.h"

namespace gradshard {
namespace {

/// A barrier that sleeps between polls, so that the ranks that are still running get the cores.
void wait_for_all_ranks() {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Ibarrier(MPI_COMM_WORLD, &request);
  for (int is_done = 0; MPI_Test(&request, &is_done, MPI_STATUS_IGNORE), is_done == 0;) {
    std::this_thread::sleep_for(std::chrono::microseconds(500));
  }
}

void run_on_mpi(int rank_count, const ClusterOptions& options,
                const std::function<void(Cluster&)>& program) {
  int rank = 0;
  int world_size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  ASSERT_LE(rank_count, world_size) << "mpirun started too few ranks";
  MPI_Comm communicator = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank < rank_count ? 0 : MPI_UNDEFINED, rank, &communicator);
  if (communicator != MPI_COMM_NULL) {
    Cluster cluster = Cluster::mpi(communicator, options);
    MPI_Comm_free(&communicator);  // The cluster has its own duplicate.
    program(cluster);
  }
  wait_for_all_ranks();
}

void run_on_service(int rank_count, const ClusterOptions& options, Device device,
                    const std::function<void(Cluster&)>& program) {
  const int worker_count = rank_count - options.servers;
  const int shard_count = options.servers > 0 ? options.servers : worker_count;
  const TemporaryDirectory directory;
  std::deque<ShardThread> shards;
  std::vector<std::string> addresses;
  for (int shard = 0; shard < shard_count; ++shard) {
    detail::ServiceOptions service{.thread_count = 1};
    service.shard.engine = {shard, shard_count};
    service.shard.device = device;
    service.shard.checkpoint_paths = detail::CheckpointPathResolver(directory / "saved");
    addresses.push_back(shards.emplace_back(service).get_address());
  }
  run_clients(
      addresses,
      {.workers = worker_count, .consistency = options.consistency, .staleness = options.staleness},
      program);
}

}  // namespace

void ClusterTest::run_cluster(const RankCounts& ranks, const Program& program,
                              ClusterOptions options) {
  options.servers = ranks.server_count;
  options.timeout = std::chrono::minutes(1);
  const auto run_rank = [&](Cluster& cluster) {
    SCOPED_TRACE(testing::Message() << "rank " << cluster.rank() << " with " << ranks.worker_count
                                    << " workers and " << ranks.server_count << " servers");
    if (cluster.is_worker()) {
      program(cluster);
    } else {
      EXPECT_EQ(cluster.serve(), 0);
    }
  };
  const int rank_count = ranks.worker_count + ranks.server_count;
  switch (GetParam().transport) {
    case TestTransport::threads:
      return Cluster::run_threads(rank_count, options, run_rank);
    case TestTransport::mpi:
      return run_on_mpi(rank_count, options, run_rank);
    case TestTransport::sockets:
      options.overlap_steps = true;
      return run_on_sockets(rank_count, options, run_rank);
    case TestTransport::service:
      return run_on_service(rank_count, options, get_device(), run_rank);
  }
}

void ClusterTest::run_with_one_worker(const Program& program) {
  for (const int server_count : {0, 1, 3}) run_cluster({1, server_count}, program);
}

void ClusterTest::run_with_two_workers(const Program& program) {
  for (const int server_count : {0, 1, 3}) run_cluster({2, server_count}, program);
}

TableOptions ClusterTest::make_sgd_table_options(std::int64_t row_count, std::int64_t dim,
                                                 const std::string& name) {
  return {.name = name,
          .rows = row_count,
          .dim = dim,
          .optimizer = Sgd{.lr = 1},
          .init = Zeros{},
          .device = get_device()};
}

Floats ClusterTest::read_rows(const Table& table, const Ids& ids) {
  return to_floats(table.lookup(make_ids(ids)).values());
}

Floats ClusterTest::read_all_rows(const Table& table) {
  Ids ids(table.rows());
  std::ranges::iota(ids, 0);
  return read_rows(table, ids);
}

}  // namespace gradshard
