// Steps that a progress thread finishes.

#include <chrono>
#include <latch>
#include <thread>

#include "tests/support/cluster_fixture.h"
#include "tests/support/thread_rendezvous.h"

namespace gradshard {
namespace {

using namespace std::chrono_literals;

class ClusterOverlap : public ClusterTest {
 protected:
  static TableOptions make_host_table_options() {
    TableOptions options = make_sgd_table_options(4);
    options.device = Device::cpu();
    return options;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterOverlap, kCpuAndGpu, threads, mpi, sockets);

// The pauses put the next call before, during and after the thread's work.
TEST_P(ClusterOverlap, LookupSeesEveryEarlierStep) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_host_table_options());
    ASSERT_TRUE(cluster.overlaps_steps());
    const Tensor ids = make_ids({0, 1, 2, 3});
    Random random(cluster.rank());
    for (int step = 0; step < 20; ++step) {
      const Found found = table.lookup(ids);
      EXPECT_EQ(to_floats(found.values()), Floats(4, -2 * step));
      Ticket<Found> prefetch = table.lookup_async(ids);
      Ticket<StepReport> ticket = cluster.step_async(found, copy_to_device(Floats(4, 1)));
      EXPECT_EQ(cluster.steps(), step + 1);
      std::this_thread::sleep_for(random.draw_index(4) * 300us);
      if (step % 2 == 0) continue;
      EXPECT_EQ(to_floats(prefetch.wait().values()), Floats(4, -2 * step));
      EXPECT_EQ(ticket.wait().step, step + 1);
    }
  };
  for (const int server_count : {0, 1})
    run_cluster({2, server_count}, program, {.overlap_steps = true});
}

TEST_P(ClusterOverlap, RejectedStepIsThrownByNextCallAndKeepsGradients) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_host_table_options());
    table.push(make_selected_rows({1}, {1}, 4));
    cluster.step_async({.reduction = cluster.rank() == 0 ? Reduction::sum : Reduction::mean});
    std::this_thread::sleep_for(5ms);
    EXPECT_THROW(read_all_rows(table), MismatchError);
    EXPECT_EQ(cluster.steps(), 0);
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{0, -2, 0, 0}));
  };
  run_cluster({2, 0}, program, {.overlap_steps = true});
}

TEST(ProgressThread, StepFinishesWhileWorkerMakesNoCall) {
  std::latch has_finished(1);
  run_on_sockets(2, {.timeout = 60s, .overlap_steps = true}, [&](Cluster& cluster) {
    Ticket<StepReport> ticket = cluster.step_async();
    if (cluster.rank() == 1) return has_finished.wait();
    EXPECT_NO_THROW(ticket.wait());  // It requires the reply of rank 1's shard.
    has_finished.count_down();
  });
}

TEST(ProgressThread, WaitPollsIsInterruptedOnlyOnCallersThread) {
  std::latch has_failed(1);
  const auto is_interrupted = [caller = std::this_thread::get_id()] {
    EXPECT_EQ(std::this_thread::get_id(), caller);
    return true;
  };
  const ClusterOptions options{
      .timeout = 24h, .is_interrupted = is_interrupted, .overlap_steps = true};
  Cluster::run_threads(2, options, [&](Cluster& cluster) {
    if (cluster.rank() == 1) {
      has_failed.wait();
      return std::move(cluster).abandon();
    }
    Ticket<StepReport> ticket = cluster.step_async();
    std::this_thread::sleep_for(150ms);
    EXPECT_THAT(get_error_message<PeerError>([&] { ticket.wait(); }), HasSubstr("interrupted"));
    EXPECT_THROW(cluster.step(), PeerError);
    has_failed.count_down();
  });
}

TEST(ProgressThread, AbandonDoesNotWaitForPeers) {
  for (const auto pause : {0ms, 20ms}) {
    std::latch has_abandoned(1);
    run_on_sockets(2, {.timeout = 24h, .overlap_steps = true}, [&](Cluster& cluster) {
      if (cluster.rank() == 1) {
        has_abandoned.wait();
        EXPECT_THROW((cluster.step(), cluster.step()), PeerError);
        return;
      }
      cluster.step_async();
      std::this_thread::sleep_for(pause);
      std::move(cluster).abandon();
      has_abandoned.count_down();
    });
  }
}

}  // namespace
}  // namespace gradshard
