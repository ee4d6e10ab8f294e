#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using ServiceFork = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceFork, kCpuOnly);

TEST_P(ServiceFork, ChildCannotUseClusterAndDestroysItWithoutDisturbingParent) {
  start_shards(2);
  Cluster cluster = connect_to_service();
  const Table table = cluster.table(make_sgd_table_options(2));
  table.push(make_selected_rows({0}, {-1}, 2));
  Ticket<StepReport> ticket = cluster.step_async();

  const pid_t child = fork();
  if (child == 0) {
    const std::vector<std::function<void()>> calls{[&] { cluster.step(); }, [&] { ticket.wait(); },
                                                   [&] { read_all_rows(table); }};
    for (const auto& call : calls) EXPECT_THAT(get_error_message(call), HasSubstr("forked child"));
    cluster = Cluster::local({.threads = 1});  // This destroys the inherited cluster.
    EXPECT_EQ(cluster.step().step, 1);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);

  EXPECT_EQ(ticket.wait().step, 1);
  EXPECT_EQ(add_to_row(cluster, table, 1, 1).step, 2);
  EXPECT_EQ(read_all_rows(table), (Floats{1, 1}));
}

}  // namespace
}  // namespace gradshard
