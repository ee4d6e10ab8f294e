// A local cluster does not wait for a GPU's check of ids, so an invalid id cancels its step there.

#include "tests/support/cluster_fixture.h"

namespace gradshard {
namespace {

class CudaCancelledStep : public ClusterTest {
 protected:
  static Table create_adam_table(Cluster& cluster, const std::string& name, Device device) {
    TableOptions options = make_sgd_table_options(2, 1, name);
    options.optimizer = Adam{.lr = 1};  // Only its first step moves a weight by the learning rate.
    options.device = device;
    return cluster.table(options);
  }
  static Ticket<StepReport> start_step(Cluster& cluster, const Table& table, std::int64_t id) {
    return cluster.step_async(table.lookup(make_ids({id})), copy_to_device(Floats{1}));
  }
};
INSTANTIATE_ON_DEVICES(CudaCancelledStep, kGpuOnly);

TEST_P(CudaCancelledStep, InvalidPushChangesNoTableAndValidPushesStayPending) {
  for (const Device device : {get_device(), Device::cpu()}) {
    Cluster cluster = Cluster::local();
    const Table valid_table = create_adam_table(cluster, "valid", device);
    const Table invalid_table = create_adam_table(cluster, "invalid", get_device());
    valid_table.push(make_selected_rows({1}, {1}, 2));
    invalid_table.push(make_selected_rows({0, 2}, {1, 1}, 2));
    EXPECT_THAT(get_error_message([&] { cluster.step(); }),
                HasSubstr("table 'invalid': id 2 at position 1"));
    EXPECT_EQ(cluster.steps(), 0);
    EXPECT_EQ(read_all_rows(valid_table), (Floats{0, 0}));

    EXPECT_EQ(cluster.step().step, 1);
    start_step(cluster, invalid_table, 0).wait();
    EXPECT_TRUE(is_close(read_all_rows(valid_table), {0, -1}));
    EXPECT_TRUE(is_close(read_all_rows(invalid_table), {-1, 0}));
  }
}

TEST_P(CudaCancelledStep, DiscardedTableDoesNotGetItsPushesBack) {
  Cluster cluster = Cluster::local();
  const Table kept_table = create_adam_table(cluster, "kept", get_device());
  const Table discarded_table = create_adam_table(cluster, "discarded", get_device());
  for (const Table& table : {kept_table, discarded_table})
    table.push(make_selected_rows({1}, {1}, 2));
  Ticket<StepReport> ticket = start_step(cluster, kept_table, 2);
  discarded_table.discard_pushes();
  EXPECT_THROW(ticket.wait(), InvalidArgument);
  EXPECT_TRUE(kept_table.has_pushes());
  EXPECT_FALSE(discarded_table.has_pushes());
}

TEST_P(CudaCancelledStep, LoopThatDropsItsTicketsGetsTheError) {
  Cluster cluster = Cluster::local();
  const Table table = create_adam_table(cluster, "items", get_device());
  const auto run_steps = [&] {
    // Each copy of the inputs completes before it returns, and so does the previous step.
    for (int step = 0; step < 200; ++step) start_step(cluster, table, 2);
  };
  EXPECT_THAT(get_error_message(run_steps), HasSubstr("its step was cancelled"));
}

TEST_P(CudaCancelledStep, InvalidLookupCancelsStepOfOtherTables) {
  for (const Device device : {get_device(), Device::cpu()}) {
    for (const bool has_earlier_push : {false, true}) {
      Cluster cluster = Cluster::local();
      const Table frozen_table = cluster.table(make_sgd_table_options(2, 1, "frozen"));
      TableOptions options = make_sgd_table_options(2);
      options.device = device;
      const Table table = cluster.table(options);
      if (has_earlier_push) table.push(make_selected_rows({1}, {1}, 2));
      const Found found = table.lookup(Tensor(Ids{0}).to(device));
      frozen_table.lookup(make_ids({2}));
      EXPECT_THROW(cluster.step(found, Floats{1}), InvalidArgument);
      EXPECT_EQ(read_all_rows(table), (Floats{0, 0}));
      EXPECT_EQ(cluster.step().step, 1);
      EXPECT_EQ(read_all_rows(table), (Floats{0, has_earlier_push ? -1.F : 0}));
    }
  }
}

TEST_P(CudaCancelledStep, CancellationCoversMoreTablesThanFitInOneLaunch) {
  Cluster cluster = Cluster::local();
  for (int index = 0; index < 70; ++index)
    cluster.table(make_sgd_table_options(1, 1, std::to_string(index)));
  const Tensor valid_ids = make_ids({0});
  std::vector<TableIds> lookups;
  for (const Table& table : cluster.tables()) lookups.push_back({table, valid_ids});
  const Found found = cluster.lookup(lookups);
  cluster.table(make_sgd_table_options(1)).push(make_selected_rows({1}, {1}, 1));
  EXPECT_THROW(cluster.step(found, std::vector(70, copy_to_device(Floats{1}))), InvalidArgument);
  for (const Table& table : cluster.tables()) EXPECT_EQ(read_all_rows(table), Floats{0});
}

TEST_P(CudaCancelledStep, OnlyTicketOfCancelledStepThrows) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(2));
  std::array tickets{start_step(cluster, table, 0), start_step(cluster, table, 2),
                     start_step(cluster, table, 1), start_step(cluster, table, 1)};
  EXPECT_EQ(tickets[2].wait().step, 2);
  EXPECT_EQ(tickets[0].wait().step, 1);
  EXPECT_THROW(tickets[1].wait(), InvalidArgument);
  EXPECT_EQ(tickets[3].wait().step, 3);
  EXPECT_EQ(cluster.steps(), 3);
  EXPECT_EQ(read_all_rows(table), (Floats{-1, -2}));
}

TEST_P(CudaCancelledStep, CancellationWithDroppedTicketIsThrownAfterNextWaitOrByClose) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(2));
  start_step(cluster, table, 2);
  EXPECT_EQ(start_step(cluster, table, 0).wait().step, 1);
  EXPECT_THAT(get_error_message([&] { cluster.step(); }), HasSubstr("id 2 at position 0"));
  EXPECT_EQ(read_all_rows(table), (Floats{-1, 0}));

  start_step(cluster, table, 3);
  EXPECT_THAT(get_error_message([&] { std::move(cluster).close(); }), HasSubstr("id 3"));
}

TEST_P(CudaCancelledStep, DiscardAlsoAppliesToPushesOfStepThatIsCancelledLater) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(2));
  table.push(make_selected_rows({0}, {1}, 2));
  Ticket<StepReport> ticket = start_step(cluster, table, 2);
  cluster.discard_pushes();
  EXPECT_THROW(ticket.wait(), InvalidArgument);
  cluster.step();
  EXPECT_EQ(read_all_rows(table), (Floats{0, 0}));
}

}  // namespace
}  // namespace gradshard
