// Failures and skipped rows that the program does not ask about must still reach the user.

#include <cmath>
#include <cstdlib>

#include "tests/support/cluster_fixture.h"
#include "tests/support/processes.h"

namespace gradshard {
namespace {

class ClusterUnobservedResult : public ClusterTest {
 protected:
  /// Runs `program` on a worker without servers and on one with two, each in a new process, because
  /// a process reads GRADSHARD_LOG only once.
  static void expect_log(const Program& program,
                         const testing::Matcher<const std::string&>& matcher) {
    GTEST_FLAG_SET(death_test_style, "threadsafe");
    const TemporaryDirectory directory;
    const ScopedEnvironmentVariable temporary_path("TMPDIR", (directory / "").c_str());
    const ScopedEnvironmentVariable log_level("GRADSHARD_LOG", "warning");
    for (const int server_count : {0, 2}) {
      const auto run_and_exit = [&] {
        run_cluster({1, server_count}, program);
        std::_Exit(HasFailure() ? 1 : 0);
      };
      EXPECT_EXIT(run_and_exit(), testing::ExitedWithCode(0), matcher);
    }
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterUnobservedResult, kCpuAndGpu, threads, service);
INSTANTIATE_ON_SOCKETS(ClusterUnobservedResult);

TEST_P(ClusterUnobservedResult, SkippedRowsAreLoggedAtTenfoldCountsAndAtClose) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    for (int step = 0; step < 12; ++step) {
      table.push(make_selected_rows({0, 1}, {NAN, 1}, 2));
      cluster.step();
    }
  };
  const auto has_warning = [](int count) {
    return HasSubstr("skipped " + std::to_string(count) + " non-finite row update(s) up to step " +
                     std::to_string(count));
  };
  expect_log(program, AllOf(has_warning(1), has_warning(10), has_warning(12),
                            testing::Not(testing::ContainsRegex("skipped ([2-9]|11) "))));
}

TEST_P(ClusterUnobservedResult, SkippedRowsAreLoggedWhenTicketsAreDropped) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    for (const float gradient : {NAN, INFINITY, 1.F})
      cluster.step_async(table.lookup(make_ids({0, 1})), copy_to_device(Floats(2, gradient)));
  };
  expect_log(program, HasSubstr("skipped 4 non-finite"));
}

TEST_P(ClusterUnobservedResult, ValidStepsLogNoWarning) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    cluster.step_async(table.lookup(make_ids({0})), copy_to_device(Floats{1}));
  };
  expect_log(program, testing::Not(HasSubstr("warning")));
}

TEST_P(ClusterUnobservedResult, InvalidLookupWithDroppedTicketIsThrownByLaterCall) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    table.lookup_async(make_ids({2}));
    EXPECT_THAT(get_error_message([&] {
                  cluster.step();
                  cluster.step();
                }),
                HasSubstr("id 2 at position 0"));
    EXPECT_EQ(read_all_rows(table), (Floats{0, 0}));
  });
}

TEST_P(ClusterUnobservedResult, FailureOfLastOperationIsLoggedByDestructor) {
  const auto program = [](Cluster& cluster) {
    cluster.table(make_sgd_table_options(2)).lookup_async(make_ids({2}));
  };
  expect_log(program, AllOf(HasSubstr("never waited for"), HasSubstr("id 2 at position 0")));
}

TEST_P(ClusterUnobservedResult, CloseThrowsFailureOfLastStep) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    cluster.step_async({.reduction = cluster.rank() == 0 ? Reduction::sum : Reduction::mean});
    EXPECT_THROW(std::move(cluster).close(), MismatchError);
  });
}

TEST_P(ClusterUnobservedResult, DroppedFailureIsThrownBehindManyRetainedFailures) {
  run_cluster({1, 1}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    std::vector<Ticket<Found>> tickets;
    tickets.reserve(100);
    for (int i = 0; i < 100; ++i) tickets.push_back(table.lookup_async(make_ids({2})));
    table.lookup_async(make_ids({3}));
    EXPECT_THAT(get_error_message([&] {
                  for (int i = 0; i < 10; ++i) cluster.step();
                }),
                HasSubstr("id 3"));
    for (Ticket<Found>& ticket : tickets)
      EXPECT_THAT(get_error_message([&] { ticket.wait(); }), HasSubstr("id 2"));
  });
}

}  // namespace
}  // namespace gradshard
