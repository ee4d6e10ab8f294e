#include <numeric>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using ClusterRejectedStep = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterRejectedStep, kCpuAndGpu, threads, mpi, service);
INSTANTIATE_ON_SOCKETS(ClusterRejectedStep);

TEST_P(ClusterRejectedStep, KeptGradientsAreNotRoundedToWireType) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(1);
    options.wire = DType::bfloat16;
    const Table table = cluster.table(options);
    table.push(make_selected_rows({0}, {1025}, 1));  // bfloat16 rounds it to 1024.
    EXPECT_THROW(
        cluster.step({.reduction = cluster.rank() == 0 ? Reduction::sum : Reduction::mean}),
        MismatchError);
    table.push(make_selected_rows({0}, {-1024}, 1));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), Floats{-2});
  });
}

TEST_P(ClusterRejectedStep, GradientsOfSeveralRejectedStepsKeepTheirOrder) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    std::vector<Ticket<StepReport>> tickets;
    for (const float gradient : {1e8F, -1e8F, 1.F}) {  // In reverse order, the sum is 0.
      table.push(make_selected_rows({0}, {gradient}, 1));
      tickets.push_back(cluster.step_async(
          {.reduction = cluster.rank() == 0 ? Reduction::sum : Reduction::mean}));
    }
    for (Ticket<StepReport>& ticket : tickets) EXPECT_THROW(ticket.wait(), MismatchError);
    cluster.step();
    EXPECT_EQ(read_all_rows(table), Floats{-2});
  });
}

using ServiceRejectedStep = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceRejectedStep, kCpuOnly);

TEST_P(ServiceRejectedStep, OversizedStepKeepsGradientsUntilTheyAreDiscarded) {
  start_shards(2, "--max-request 1MiB");
  for (const Consistency consistency : {Consistency::sync, Consistency::async}) {
    Cluster cluster = connect_to_service({.consistency = consistency});
    const Table table = cluster.table(make_sgd_table_options(200'000, 1, to_string(consistency)));
    Ids ids(table.rows());
    std::ranges::iota(ids, 0);
    table.push(make_selected_rows(ids, Floats(ids.size(), 1), table.rows()));
    EXPECT_THROW(cluster.step(), InvalidArgument);
    EXPECT_THROW(cluster.step_async().wait(), InvalidArgument);
    cluster.discard_pushes();
    EXPECT_EQ(add_to_row(cluster, table, 1, 1).step, 1);
    EXPECT_EQ(read_rows(table, {0, 1}), (Floats{0, 1}));
  }
}

}  // namespace
}  // namespace gradshard
