// Reading and assigning what a table has besides its weights.

#include <numeric>

#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

/// Pushes a gradient that depends on the weights, and runs a step.
void train_rows(Cluster& cluster, const Table& table, const Ids& ids) {
  const Found found = table.lookup(ids);
  Floats gradients = to_floats(found.values());
  for (float& gradient : gradients) gradient += 1;
  cluster.step(found, gradients);
}

TableOptions make_keyed_options(const Hashed& hashed = {}) {
  return {.name = "keys", .dim = 3, .optimizer = Adam{.lr = 0.1}, .hashed = hashed};
}

using ClusterTableState = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterTableState, kCpuAndGpu, threads, mpi, service);

Table create_numbered_table(Cluster& cluster, int index, const Optimizer& optimizer, bool is_hashed,
                            Device device) {
  TableOptions options{std::to_string(index), is_hashed ? 0 : 5, 3, optimizer, Zeros{}};
  if (is_hashed) {
    options.hashed = Hashed{};
  } else {
    options.device = device;
  }
  return cluster.table(options);
}

TEST_P(ClusterTableState, CopiedStateContinuesBitwiseIdentically) {
  const auto program = [](Cluster& cluster) {
    const Ids all_ids{4, 0, 3, 1, 2, 0};
    const Ids assigned_ids = cluster.rank() == 0 ? all_ids : Ids{};
    int table_count = 0;
    for (const Optimizer& optimizer : std::vector<Optimizer>{
             Sgd{}, Adagrad{.initial_accumulator_value = 2}, RowwiseAdagrad{}, Adam{}, Ftrl{}}) {
      for (const bool is_hashed : {false, true}) {
        const Table source =
            create_numbered_table(cluster, table_count++, optimizer, is_hashed, get_device());
        const Table copy =
            create_numbered_table(cluster, table_count++, optimizer, is_hashed, get_device());
        for (const Ids& ids : {Ids{0, 1}, Ids{1, 4}}) train_rows(cluster, source, ids);
        copy.assign(assigned_ids, source.lookup(assigned_ids).values());
        copy.assign_optimizer_state(assigned_ids,
                                    source.read_optimizer_state(make_ids(assigned_ids)));
        copy.set_step_count(source.read_step_count());
        for (const Table& table : {source, copy}) train_rows(cluster, table, all_ids);
        EXPECT_EQ(to_bits(read_rows(copy, all_ids)), to_bits(read_rows(source, all_ids)));
        EXPECT_EQ(copy.read_step_count(), 3);
      }
    }
  };
  for (const RankCounts ranks : {RankCounts{1, 0}, RankCounts{2, 0}, RankCounts{2, 3}})
    run_cluster(ranks, program, {.piece_bytes = 32});
}

TEST_P(ClusterTableState, StateHasEachMomentInOrderAndStartsAsTheInitialValue) {
  run_with_one_worker([](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(2, 3, "adam");
    options.optimizer = Adam{.beta1 = 0.5, .beta2 = 0.75};
    options.dtype = DType::float16;
    const Table adam = cluster.table(options);
    adam.push(make_selected_rows({1}, {2, 4, 6}, 2, 3));
    cluster.step();
    EXPECT_EQ(to_floats(adam.read_optimizer_state(Ids{1})), (Floats{1, 2, 3, 1, 4, 9}));
    const Floats weights = read_all_rows(adam);
    adam.assign_optimizer_state(Ids{1, 0}, Floats(12, 7));
    EXPECT_EQ(read_all_rows(adam), weights);

    options = make_sgd_table_options(2, 1, "adagrad");
    options.optimizer = Adagrad{.initial_accumulator_value = 3};
    const Table dense = cluster.table(options);
    const Table hashed = cluster.table(
        {.name = "keys", .dim = 1, .optimizer = options.optimizer, .hashed = Hashed{}});
    for (const Table& table : {dense, hashed}) {
      table.assign_optimizer_state(Ids{0}, Floats{0});
      EXPECT_EQ(to_floats(table.read_optimizer_state(Ids{1, 0})), (Floats{3, 0}));
    }
  });
}

TEST_P(ClusterTableState, InvalidInputThrowsAndOtherWorkersContinue) {
  run_cluster({2, 2}, [](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(2);
    options.optimizer = Adam{};
    const Table table = cluster.table(options);
    const Table keys = cluster.table(make_keyed_options());
    if (cluster.rank() == 0) {
      EXPECT_THAT(get_error_message([&] { table.assign_optimizer_state(Ids{1}, Floats{1}); }),
                  HasSubstr("state must have shape (1, 2)"));
      EXPECT_THAT(get_error_message([&] { table.read_optimizer_state(Ids{2}); }),
                  HasSubstr("id 2 at position 0 is outside"));
      EXPECT_THAT(get_error_message([&] { keys.assign_key_counters(Ids{1}, Floats{1, 1}); }),
                  HasSubstr("counters must be int32 with shape (1, 2)"));
    } else {
      table.assign_optimizer_state(Ids{0}, Floats{1, 2});
      EXPECT_EQ(to_floats(table.read_optimizer_state(Ids{0, 1})), (Floats{1, 2, 0, 0}));
      keys.assign_key_counters(Ids{}, {});
    }
    EXPECT_THAT(get_error_message([&] { table.set_step_count(-1); }), HasSubstr("step_count must"));
    EXPECT_THROW(table.set_step_count(1 + cluster.rank()), MismatchError);
    EXPECT_EQ(table.read_step_count(), 0);
    EXPECT_THAT(get_error_message([&] { table.list_keys(); }),
                HasSubstr("requires a hashed table"));
    EXPECT_THROW(cluster.rank() == 0 ? table.assign(Ids{0}, Floats{1})
                                     : table.assign_optimizer_state(Ids{0}, Floats{1, 2}),
                 MismatchError);
  });
}

TEST_P(ClusterTableState, Beta1AppliesFromTheNextStep) {
  for (const int worker_count : {1, 2}) {
    run_cluster({worker_count, 0}, [](Cluster& cluster) {
      TableOptions options = make_sgd_table_options(1);
      options.optimizer = Adam{.lr = 1, .beta1 = 0.5, .beta2 = 0, .eps = 1e-30};
      const Table other = cluster.table(make_sgd_table_options(1, 1, "other"));
      const Table table = cluster.table(options);
      const auto run_step = [&] {
        for (const Table& pushed : {table, other}) pushed.push(make_selected_rows({0}, {1}, 1));
        cluster.step({.reduction = Reduction::mean});
      };
      run_step();
      table.set_beta1(0.75);
      run_step();
      EXPECT_TRUE(is_close(read_all_rows(table), {-1 - 0.625 / (1 - 0.75 * 0.75)}));
      EXPECT_THAT(get_error_message([&] { table.set_beta1(1); }), HasSubstr("beta1 must be"));
      EXPECT_THAT(get_error_message([&] { other.set_beta1(0); }), HasSubstr("adam, not sgd"));
      EXPECT_EQ(table.beta1(), 0.75);
      if (cluster.workers() == 1) return;
      table.set_beta1(0.25 * cluster.rank());
      EXPECT_THAT(get_error_message<MismatchError>(run_step), HasSubstr("beta1 values of table"));
    });
  }
}

using ClusterKeys = ClusterTest;
INSTANTIATE_ON_TRANSPORTS(ClusterKeys, kCpuOnly, threads, mpi, service);

TEST_P(ClusterKeys, ListReturnsEachKeyOnceAcrossPartitions) {
  for (const RankCounts ranks : {RankCounts{1, 0}, RankCounts{2, 0}}) {
    run_cluster(ranks, [](Cluster& cluster) {
      const Table table =
          cluster.table({.name = "keys", .dim = 1, .init = Zeros{}, .hashed = Hashed{}});
      Ids keys(140'000);
      std::ranges::iota(keys, -70'000);
      const Ids assigned = cluster.rank() == 0 ? keys : Ids{};
      table.assign(assigned, Floats(assigned.size(), 1));
      EXPECT_TRUE(to_ids(table.list_keys()) == keys);
    });
  }
}

TEST_P(ClusterKeys, EraseRemovesKeysAndFreesTheirCapacity) {
  run_cluster({2, 1}, [](Cluster& cluster) {
    constexpr std::int64_t kKeyCount = 40;
    const Table table = cluster.table({.name = "keys",
                                       .dim = 1,
                                       .init = Zeros{},
                                       .hashed = Hashed{.memory_limit = 36 * kKeyCount}});
    Ids keys(kKeyCount);
    std::ranges::iota(keys, -1);
    table.assign(keys, Floats(kKeyCount, 1));
    EXPECT_THROW(table.assign(Ids{100}, Floats{2}), OutOfMemory);
    table.erase_keys(cluster.rank() == 0 ? Ids(keys.begin(), keys.begin() + 20)
                                         : Ids{-1, 100, 100});
    table.assign(Ids{100}, Floats{2});
    keys.erase(keys.begin(), keys.begin() + 20);
    keys.push_back(100);
    EXPECT_EQ(to_ids(table.list_keys()), keys);
    EXPECT_EQ(read_rows(table, {-1, 19, 100}), (Floats{0, 1, 2}));
  });
}

TEST_P(ClusterKeys, CopiedCountersAdmitAndEvictAtTheSameSteps) {
  run_with_two_workers([](Cluster& cluster) {
    TableOptions options = make_keyed_options({.admit_after = 2, .evict_after = 3});
    const Table source = cluster.table(options);
    options.name = "copy";
    const Table copy = cluster.table(options);
    for (const Ids& keys : {Ids{1, 2, 9}, Ids{1, 2}, Ids{2, 3}, Ids{4}})
      train_rows(cluster, source, keys);
    const auto [keys, counters] = source.read_key_counters();
    EXPECT_EQ(to_ids(source.list_keys()), (Ids{1, 2}));
    EXPECT_EQ(to_ids(keys), (Ids{1, 2, 3, 4}));
    EXPECT_EQ(to_ids(counters), (Ids{2, 0, 1, 0, 1, 1, 0, 1}));

    copy.assign_key_counters(keys, counters);
    EXPECT_EQ(copy.list_keys().numel(), 0);
    copy.assign(Ids{1, 2}, Floats(6, 1));
    copy.assign_key_counters(keys, counters);
    for (const Table& table : {source, copy}) {
      train_rows(cluster, table, {3});
      EXPECT_EQ(to_ids(table.list_keys()), (Ids{2, 3}));
    }
  });
}

using ServiceTableState = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceTableState, kCpuOnly);

TEST_P(ServiceTableState, ChangesAreRecoveredFromTheLog) {
  start_shards(2);
  const Ids keys{1, 2, 3, 4, 5, 6};
  run_workers({.workers = 2}, [&](Cluster& cluster) {
    const Table table = cluster.table(make_keyed_options({.admit_after = 3}));
    table.assign_optimizer_state(Ids{1, 2, 3, 4}, Floats(24, 2));
    table.erase_keys(Ids{2});
    table.assign_key_counters(Ids{5}, Tensor(std::vector{0, 2}, {1, 2}));
    table.set_step_count(7);
    table.set_beta1(0.5);
    table.push(table.lookup(keys), Floats(18, 2));
    cluster.compute_push_norms({table});
    cluster.step();
  });
  for (ShardProcess& shard : shards) shard.restart();
  Cluster reader = connect_to_service({.read_only = true});
  const Table table = reader.find_table("keys");
  EXPECT_EQ(to_ids(table.list_keys()), (Ids{1, 3, 4, 5}));
  EXPECT_EQ(table.read_step_count(), 8);
  EXPECT_EQ(to_floats(table.read_optimizer_state(Ids{1})).front(), 3);
  EXPECT_THAT(get_error_message([&] { table.erase_keys(Ids{1}); }), HasSubstr("read-only"));
  EXPECT_THAT(get_error_message([&] { table.set_step_count(1); }), HasSubstr("read-only"));
}

TEST_P(ServiceTableState, InvalidRequestsAreRejected) {
  using detail::Operation;
  start_shards(1, "--in-memory");
  connect_to_service({.job = "a"}).table(make_sgd_table_options(2));
  RawClient client(shards[0].get_address());
  client.join_as_worker(0);
  const auto get_rejection = [&](Operation operation, std::int64_t parameter) {
    detail::Request request = make_row_request(operation, {}, {}, 1);
    request.payload = detail::encode_table_parameters({&parameter, 1});
    return client.send_request(request).payload;
  };
  EXPECT_THAT(get_rejection(Operation::compute_norms, 3), HasSubstr("must be at most 2, got 3"));
  EXPECT_THAT(get_rejection(Operation::set_step_count, INT64_MAX), HasSubstr("must be at most"));
  EXPECT_THAT(get_rejection(Operation::erase_keys, 0), HasSubstr("is not hashed"));
  EXPECT_THAT(get_rejection(Operation::assign_key_counters, 0), HasSubstr("is not hashed"));
  detail::Request pull = make_row_request(Operation::pull, {0});
  pull.header.flags.selects_optimizer_state = true;
  EXPECT_THAT(client.send_request(pull).payload, HasSubstr("has no optimizer state"));
  const auto inspect = [&](const std::vector<std::string>& items) {
    return client.send_request({{Operation::inspect_table}, detail::encode_string_list(items)})
        .payload;
  };
  EXPECT_THAT(inspect({"1", "0", "1"}), HasSubstr("no table with index 1"));
  EXPECT_THAT(inspect({"0", "2", "2"}), HasSubstr("no partition 2 of 2"));
}

}  // namespace
}  // namespace gradshard
