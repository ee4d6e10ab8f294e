#include "tests/support/cluster_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

class ClusterInvalidInput : public ClusterTest {
 protected:
  /// A GPU may throw a push's error at the next call that waits.
  static std::string get_push_error(Cluster& cluster, const std::function<void()>& push) {
    return get_error_message([&] {
      push();
      if (get_device().is_cuda()) cluster.step();
    });
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterInvalidInput, kCpuAndGpu, threads, mpi);

TEST_P(ClusterInvalidInput, PushThrowsAndChangesNothingWhenIdIsOutOfRange) {
  run_with_one_worker([](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(10);
    options.optimizer = Adam{};
    const Table table = cluster.table(options);
    for (const std::int64_t invalid_id : Ids{10, -1, INT64_MIN, (1LL << 32) + 3}) {
      EXPECT_THAT(
          get_push_error(cluster,
                         [&] { table.push(make_selected_rows({3, invalid_id}, {1, 1}, 10)); }),
          HasSubstr("table 'items': id " + std::to_string(invalid_id) + " at position 1"));
      cluster.step();
    }
    EXPECT_THAT(read_all_rows(table), testing::Each(0));

    // Adam shows that the rejected pushes did not count as steps.
    ReferenceTable reference(options, Floats(10, 0));
    reference.push({3}, {1});
    reference.step();
    table.push(make_selected_rows({3}, {1}, 10));
    cluster.step();
    EXPECT_TRUE(is_close(read_all_rows(table), reference.get_weights(), 1e-7));
  });
}

TEST_P(ClusterInvalidInput, RejectedPushKeepsOtherPushes) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    table.push(make_selected_rows({0}, {1}, 2));
    get_push_error(cluster, [&] { table.push(make_selected_rows({0, 2}, {10, 10}, 2)); });
    table.push(make_selected_rows({1}, {2}, 2));
    cluster.step();
    EXPECT_EQ(read_all_rows(table), (Floats{-1, -2}));
  });
}

TEST_P(ClusterInvalidInput, ShapeAndDtypeErrorsNameTable) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(4, 2));
    const Table other_table = cluster.table(make_sgd_table_options(4, 2, "other"));
    const Found found = table.lookup(make_ids({1, 2}));
    const Tensor four_ones = copy_to_device(Floats(4, 1));
    const std::vector<std::function<void()>> calls{
        [&] { table.push(found, copy_to_device(Floats(3, 1))); },
        [&] { table.push(found, four_ones.reshape({4, 1})); },
        [&] { table.push(found, copy_to_device(std::vector<double>(4, 1))); },
        [&] { table.push(other_table.lookup(make_ids({1, 2})), four_ones); },
        [&] { table.push(make_selected_rows({1}, {1, 1}, 5, 2)); },
        [&] { table.push(make_selected_rows({1}, {1}, 4, 1)); },
        [&] {
          table.push(CooTensor(make_ids({1, 2}).reshape({2, 1}), four_ones.slice(0, 1), {4, 2}));
        },
        [&] { cluster.step(found, copy_to_device(Floats(5, 1))); },
        [&] { table.lookup(four_ones); },
        [&] { table.lookup(make_ids({1}), {.out = four_ones}); },
        [&] { table.lookup(make_ids({1, 2}), {.out = four_ones.read_only()}); },
        [&] { table.sparse_mask(make_selected_rows({1}, {1}, 4, 1)); },
        [&] { table.assign(make_ids({1, 4}), four_ones); },
        [&] { table.assign_all(four_ones); }};
    for (std::size_t i = 0; i < calls.size(); ++i) {
      EXPECT_THAT(get_error_message(calls[i]), HasSubstr("table 'items'")) << "call " << i;
    }
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_THAT(read_all_rows(table), testing::Each(0));
  });
}

TEST_P(ClusterInvalidInput, MultiTablePushIsRejectedAtomically) {
  run_with_one_worker([](Cluster& cluster) {
    const Table valid_table = cluster.table(make_sgd_table_options(1, 1, "good"));
    const Table invalid_table = cluster.table(make_sgd_table_options(1, 1, "bad"));
    const Found found =
        cluster.lookup({{valid_table, make_ids({0})}, {invalid_table, make_ids({0})}});
    EXPECT_THAT(get_error_message([&] {
                  cluster.push(found, {copy_to_device(Floats{1}), copy_to_device(Floats{1, 2})});
                }),
                HasSubstr("'bad'"));
    cluster.step();
    EXPECT_EQ(read_all_rows(valid_table), Floats{0});
  });
}

TEST_P(ClusterInvalidInput, LookupErrorIsThrownNoLaterThanStep) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(10));
    EXPECT_THAT(get_error_message([&] {
                  cluster.step(table.lookup(make_ids({3, 10})), copy_to_device(Floats{1, 1}));
                }),
                HasSubstr("id 10 at position 1"));
    cluster.step();
    EXPECT_THAT(read_all_rows(table), testing::Each(0));
  });
}

TEST_P(ClusterInvalidInput, InvalidLookupOrAssignThrowsOnOneWorkerWhileOthersFinish) {
  run_with_two_workers([](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(2));
    if (cluster.rank() == 0) {
      table.assign(make_ids({0}), copy_to_device(Floats{5}));
      EXPECT_EQ(read_rows(table, {0}), Floats{5});
    } else {
      EXPECT_THAT(
          get_error_message([&] { table.assign(make_ids({1, 2}), copy_to_device(Floats{7, 7})); }),
          HasSubstr("id 2"));
      EXPECT_THAT(get_error_message([&] { table.lookup(make_ids({2})); }), HasSubstr("id 2"));
    }
    EXPECT_EQ(read_all_rows(table), (Floats{5, 0}));
  });
}

TEST_P(ClusterInvalidInput, MismatchedCallsNameRanksAndKeepGradients) {
  run_with_two_workers([](Cluster& cluster) {
    const bool is_rank_0 = cluster.rank() == 0;
    const Table table = cluster.table(make_sgd_table_options(2));
    const Table other_table = cluster.table(make_sgd_table_options(2, 1, "other"));
    table.push(make_selected_rows({1}, {1}, 2));
    EXPECT_THAT(get_error_message<MismatchError>([&] {
                  if (is_rank_0) cluster.step();
                  table.lookup(make_ids({0}));
                }),
                HasSubstr("rank 0 called step on 'items'; rank 1 called lookup on 'items'"));
    EXPECT_THAT(
        get_error_message<MismatchError>([&] { read_all_rows(is_rank_0 ? table : other_table); }),
        HasSubstr("rank 1 called lookup on 'other'"));
    EXPECT_THAT(get_error_message<MismatchError>(
                    [&] { cluster.table(make_sgd_table_options(is_rank_0 ? 3 : 4, 1, "new")); }),
                HasSubstr("\"rows\":4"));
    EXPECT_THAT(get_error_message<MismatchError>([&] {
                  cluster.step({.reduction = is_rank_0 ? Reduction::sum : Reduction::mean});
                }),
                HasSubstr("mean"));
    table.set_learning_rate(is_rank_0 ? 1 : 2);
    EXPECT_THAT(get_error_message<MismatchError>([&] { cluster.step(); }),
                HasSubstr("learning rates"));

    table.set_learning_rate(1);
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_all_rows(table), (Floats{0, -2}));
  });
}

TEST_P(ClusterInvalidInput, ErrorOfDiscardedTicketIsThrownByNextCallWithoutSideEffects) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(1));
    table.push(make_selected_rows({0}, {1}, 1));
    std::optional ticket =
        cluster.step_async({.reduction = cluster.rank() == 0 ? Reduction::sum : Reduction::mean});
    EXPECT_EQ(read_all_rows(table), Floats{0});
    ticket.reset();
    EXPECT_THROW(cluster.step(), MismatchError);
    EXPECT_EQ(read_all_rows(table), Floats{0});
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(read_all_rows(table), Floats{-2});
  });
}

TEST(LocalOptions, InvalidOptionsAndWrongRoleThrow) {
  EXPECT_THAT(get_error_message([] { Cluster::local({.servers = 1}); }),
              HasSubstr("require 2 ranks"));
  EXPECT_THAT(get_error_message([] { Cluster::local({.threads = -1}); }), HasSubstr("threads"));
  EXPECT_THAT(get_error_message([] { Cluster::local({.timeout = {}}); }), HasSubstr("timeout"));
  EXPECT_THAT(get_error_message([] { Cluster::local({.piece_bytes = 0}); }),
              HasSubstr("piece_bytes"));
  Cluster::run_threads(2, {.servers = 1}, [](Cluster& cluster) {
    if (cluster.is_worker()) {
      EXPECT_THAT(get_error_message([&] { cluster.serve(); }), HasSubstr("is a worker"));
    } else {
      EXPECT_THAT(get_error_message([&] { cluster.step(); }), HasSubstr("dedicated server"));
    }
  });
}

}  // namespace
}  // namespace gradshard
