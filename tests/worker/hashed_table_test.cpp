#include <map>
#include <numeric>

#include "core/io/safetensors.h"
#include "server/checkpoint/manifest.h"
#include "tests/support/checkpoint_fixture.h"
#include "tests/support/reference_table.h"

namespace gradshard {
namespace {

using testing::Each;

/// Returns the key whose hash is `bits`.
std::int64_t find_key_with_hash(std::uint64_t bits) {
  constexpr std::uint64_t kInverseFactor = 0xcfee444d8b59a89b;
  return static_cast<std::int64_t>(
      detail::hash_key(static_cast<std::int64_t>(bits), kInverseFactor));
}

/// The table is on the host, and the workers' tensors on the test's device.
class ClusterHashedTable : public CheckpointTest {
 protected:
  static TableOptions make_hashed_table_options(const Hashed& hashed = {}, std::int64_t dim = 1) {
    TableOptions options = make_sgd_table_options(0, dim);
    options.device = Device::cpu();
    options.hashed = hashed;
    return options;
  }

  static void increment_keys(Cluster& cluster, const Table& table, const Ids& keys) {
    table.push(make_selected_rows(keys, Floats(keys.size(), -1), 0));
    cluster.step();
  }

  static Ids make_key_range(std::int64_t first, std::int64_t count) {
    Ids keys(count);
    std::ranges::iota(keys, first);
    return keys;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterHashedTable, kCpuAndGpu, threads, mpi, service);

TEST_P(ClusterHashedTable, StepAndLookupDistinguishAll64KeyBits) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_hashed_table_options());
    Ids keys{0, -1, INT64_MIN, INT64_MAX};
    for (int bit = 0; bit < 63; ++bit) keys.push_back(std::int64_t{1} << bit);
    // The hashes of these keys have identical high bits.
    for (std::uint64_t bits = 500; bits > 0; --bits)
      keys.push_back(find_key_with_hash(bits < 9 ? bits : bits << 32));
    Floats values(keys.size());
    std::ranges::iota(values, 1);
    Ids duplicated_keys = keys;
    duplicated_keys.insert(duplicated_keys.end(), keys.begin(), keys.end());
    Floats half_gradients;
    for (std::size_t i = 0; i < duplicated_keys.size(); ++i)
      half_gradients.push_back(-values[i % keys.size()] / 2);
    cluster.step(table.lookup(make_ids(duplicated_keys)), copy_to_device(half_gradients));
    EXPECT_EQ(read_rows(table, keys), values);
    EXPECT_EQ(to_floats(table.lookup(copy_to_device(std::vector{-1, 3})).values()), (Floats{2, 0}));
  });
}

TEST_P(ClusterHashedTable, TrainingIsBitwiseIdenticalToDenseTable) {
  for (const Optimizer& optimizer : make_all_optimizers()) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      std::vector<Bits> results;
      for (const int server_count : {-1, 0, 3}) {
        run_cluster({2, std::max(server_count, 0)}, [&](Cluster& cluster) {
          TableOptions options{.name = "items",
                               .rows = 3000,
                               .dim = 5,
                               .optimizer = optimizer,
                               .padding_id = 7,
                               .dtype = dtype};
          if (server_count >= 0) {
            options.rows = 0;
            options.hashed = Hashed{};
          }
          const Table table = cluster.table(options);
          Random random(cluster.rank());
          for (int step = 0; step < 4; ++step) {
            const auto bags = RaggedTensor::from_lists<std::int64_t>(
                {random.draw_skewed_ids(900, 3000), {7, 8}, {}}, get_device());
            const Found found = table.pool(bags, {Pooling::mean});
            cluster.step(found, found.values());
          }
          const Bits bits = to_bits(read_rows(table, make_key_range(0, 3000)));
          if (cluster.rank() == 0) results.push_back(bits);
        });
      }
      if (!results.empty()) EXPECT_THAT(results, Each(results.front()));
    }
  }
}

TEST_P(ClusterHashedTable, LookupOfRepeatedAndMissingKeysMatchesDenseTable) {
  for (const DType dtype : {DType::float32, DType::float16}) {
    std::vector<Bits> results;
    for (const bool is_hashed : {false, true}) {
      run_with_one_worker([&](Cluster& cluster) {
        TableOptions options{.name = "items", .dim = 19, .padding_id = 7, .dtype = dtype};
        if (is_hashed) options.hashed = Hashed{};
        if (!is_hashed) options.rows = 9000;
        const Table table = cluster.table(options);
        Random random(1);
        for (int step = 0; step < 3; ++step) {
          Ids keys = random.draw_skewed_ids(6000, 9000);
          keys[10] = keys[20] = 7;
          const Tensor key_tensor =
              copy_to_device(std::vector<std::int32_t>(keys.begin(), keys.end()));
          const Found found = table.lookup(key_tensor.reshape({30, 200}));
          if (step == 2) results.push_back(to_bits(to_floats(found.values())));
          cluster.step(found, found.values());
        }
      });
    }
    if (!results.empty()) EXPECT_THAT(results, Each(results.front()));
  }
}

/// A reference for admission and eviction, in which a key's value is its number of pushes.
class ReferenceKeyTable {
 public:
  explicit ReferenceKeyTable(const Hashed& options) : options_(options) {}

  /// Simulates a step of all workers over a sliding key range, and returns this worker's keys.
  Ids step(const Cluster& cluster) {
    ++step_count_;
    Ids local_keys;
    std::map<std::int64_t, float> push_counts;
    for (int worker = 0; worker < cluster.workers(); ++worker) {
      Ids keys = random_.draw_uniform_ids(70, 200);
      for (std::int64_t& key : keys) ++push_counts[key += 5 * step_count_];
      if (worker == cluster.rank()) local_keys = keys;
    }
    for (const auto& [key, count] : push_counts) {
      keys_[key].last_update_step = step_count_;
      if (++keys_[key].admission_count >= options_.admit_after) keys_[key].value += count;
    }
    std::erase_if(keys_, [&](const auto& entry) {
      return step_count_ - entry.second.last_update_step >= options_.evict_after;
    });
    return local_keys;
  }

  std::int64_t size() const { return std::ssize(keys_); }
  Floats get_values() const {
    Floats values(500);
    for (const auto& [key, entry] : keys_) values[key] = entry.value;
    return values;
  }

 private:
  struct KeyState {
    std::int64_t admission_count = 0;
    std::int64_t last_update_step = 0;
    float value = 0;
  };

  Hashed options_;
  Random random_{1};
  std::int64_t step_count_ = 0;
  std::map<std::int64_t, KeyState> keys_;
};

TEST_P(ClusterHashedTable, AdmissionAndEvictionMatchReferenceAcrossShardsAndCheckpoints) {
  const auto train_and_compare = [](Cluster& cluster, const Table& table,
                                    ReferenceKeyTable& reference) {
    for (int step = 0; step < 30; ++step) {
      increment_keys(cluster, table, reference.step(cluster));
      if (step % 7 == 0) cluster.step();  // It has no push, so the table does not count it.
      ASSERT_EQ(read_rows(table, make_key_range(0, 500)), reference.get_values()) << step;
    }
  };
  for (const Hashed& options : {Hashed{1, 1}, {3, 4}, {2, 1000}}) {
    const auto program = [&](Cluster& cluster) {
      const Table table = cluster.table(make_hashed_table_options(options));
      ReferenceKeyTable reference(options);
      train_and_compare(cluster, table, reference);
      if (cluster.shards() != 3 || is_on_service()) cluster.save(get_checkpoint_name("c"));
      cluster.load(get_checkpoint_name("c"));
      if (!is_on_service())
        EXPECT_EQ(detail::Manifest::read(get_path("c")).tables[0].get_row_count(),
                  reference.size());
      train_and_compare(cluster, table, reference);
    };
    run_cluster({1, 0}, program);
    run_with_two_workers(program);
  }
}

TEST_P(ClusterHashedTable, EvictedKeyIsReinitializedAndPaddingIsNeverAdmitted) {
  run_with_one_worker([](Cluster& cluster) {
    TableOptions options = make_hashed_table_options({.evict_after = 1});
    options.optimizer = Adagrad{.lr = 1, .eps = 0};
    options.init = Uniform{10, 10};
    options.padding_id = -1;
    const Table table = cluster.table(options);
    increment_keys(cluster, table, {5, -1});
    EXPECT_EQ(read_rows(table, {5, -1, 6}), (Floats{11, 0, 10}));
    increment_keys(cluster, table, {});
    EXPECT_EQ(read_rows(table, {5}), Floats{10});
    increment_keys(cluster, table, {5});
    EXPECT_EQ(read_rows(table, {5}), Floats{11});
  });
}

TEST_P(ClusterHashedTable, StepIsRejectedOnAllShardsAtMemoryLimit) {
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(
        make_hashed_table_options({.evict_after = 2, .memory_limit = 100L * (32 + 4)}));
    Ids first_shard_keys;  // On shard 0 for any shard count.
    for (std::uint64_t bits = 1; bits <= 100; ++bits)
      first_shard_keys.push_back(find_key_with_hash(bits));
    increment_keys(cluster, table, first_shard_keys);
    increment_keys(cluster, table, first_shard_keys);
    const Ids overflow_keys{first_shard_keys[0], find_key_with_hash(101),
                            find_key_with_hash(UINT64_MAX)};
    EXPECT_THAT(get_error_message<OutOfMemory>([&] {
                  cluster.step(table.lookup(make_ids(overflow_keys)),
                               copy_to_device(Floats(3, -1)));
                }),
                AllOf(HasSubstr("table 'items' is full"), HasSubstr("limit is 3600")));
    EXPECT_THROW(cluster.step(), OutOfMemory);
    EXPECT_THROW(table.assign(make_ids(overflow_keys), copy_to_device(Floats(3, 9))), OutOfMemory);
    const auto worker_count = static_cast<float>(cluster.workers());
    EXPECT_EQ(read_rows(table, overflow_keys), (Floats{2 * worker_count, 0, 0}));

    cluster.discard_pushes();
    for (int step = 0; step < 2; ++step) increment_keys(cluster, table, {});
    increment_keys(cluster, table, overflow_keys);
    EXPECT_THAT(read_rows(table, overflow_keys), Each(worker_count));
    EXPECT_EQ(cluster.steps(), 5);
  };
  run_cluster({1, 0}, program);
  run_with_two_workers(program);
}

TEST_P(ClusterHashedTable, RejectedStepsOfFullTableAgeKeysOnAllShardsWithNextAcceptedStep) {
  const auto program = [](Cluster& cluster) {
    const Table table =
        cluster.table(make_hashed_table_options({.evict_after = 5, .memory_limit = 4L * (32 + 4)}));
    Ids keys;  // On shard 0 for any shard count, except for the first.
    keys.push_back(find_key_with_hash(UINT64_MAX));
    for (std::uint64_t bits = 1; bits <= 9; ++bits) keys.push_back(find_key_with_hash(bits));
    const auto expect_rejection = [&](const Ids& pushed_keys) {
      const Floats weights = read_rows(table, keys);
      EXPECT_THROW(increment_keys(cluster, table, pushed_keys), OutOfMemory);
      cluster.discard_pushes();
      EXPECT_EQ(read_rows(table, keys), weights);
    };
    increment_keys(cluster, table, {keys[0], keys[1], keys[2]});
    increment_keys(cluster, table, {keys[3]});
    // No expiry lets this step fit, so it does not count.
    for (int i = 0; i < 6; ++i) expect_rejection({keys.begin() + 5, keys.end()});
    const Ids new_keys{keys[1], keys[4], keys[5]};
    for (int i = 0; i < 4; ++i) expect_rejection(new_keys);
    increment_keys(cluster, table, new_keys);
    // This step keeps its own keys, and is the fifth since that of keys[3].
    const auto count = static_cast<float>(cluster.workers());
    EXPECT_EQ(read_rows(table, keys), (Floats{0, 2 * count, 0, 0, count, count, 0, 0, 0, 0}));
    increment_keys(cluster, table, {keys[6]});
    EXPECT_THAT(read_rows(table, {keys[4], keys[6]}), Each(count));
    EXPECT_EQ(cluster.steps(), 4);
  };
  run_cluster({1, 0}, program);
  run_with_two_workers(program);
}

TEST_P(ClusterHashedTable, RejectedAssignChangesNothingInAnyRoundOfAnyWorker) {
  constexpr std::int64_t kDim = 1 << 16;  // A round has 15 rows.
  constexpr std::int64_t kMaxKeyCount = 20;
  const auto program = [](Cluster& cluster) {
    const Table table = cluster.table(
        make_hashed_table_options({.memory_limit = kMaxKeyCount * (32 + 4 * kDim)}, kDim));
    const auto assign_keys = [&](std::uint64_t first_hash, std::int64_t count, float value) {
      Ids keys{find_key_with_hash(cluster.shards() > 1 ? UINT64_MAX : first_hash)};
      for (std::int64_t i = 0; i < count; ++i) keys.push_back(find_key_with_hash(first_hash + i));
      table.assign(make_ids(keys), copy_to_device(Floats(keys.size() * kDim, value)));
      return Ids{keys.front(), keys.back()};
    };
    const Ids assigned_keys = assign_keys(1, 1, 7);
    // With two workers, the keys of each would fit alone.
    const std::int64_t count = kMaxKeyCount / cluster.workers() + 1;
    EXPECT_THROW(assign_keys(1 + cluster.rank() * count, count, 1), OutOfMemory);
    EXPECT_TRUE(read_rows(table, assigned_keys) == Floats(2 * kDim, 7));
    EXPECT_TRUE(read_rows(table, {find_key_with_hash(2)}) == Floats(kDim, 0));
    // The rejected keys are released, and those that all workers assign count once.
    EXPECT_TRUE(read_rows(table, assign_keys(100, kMaxKeyCount - 1, 2)) == Floats(2 * kDim, 2));
  };
  run_cluster({1, 0}, program);
  run_with_two_workers(program);
}

TEST_P(ClusterHashedTable, AssignWritesByKeyAndDenseOnlyUsageThrows) {
  run_with_one_worker([](Cluster& cluster) {
    const Table table = cluster.table(make_hashed_table_options({.admit_after = 5}));
    table.assign(make_ids({-9, 4, -9}), copy_to_device(Floats{1, 2, 3}));
    increment_keys(cluster, table, {4, 6});
    EXPECT_EQ(to_floats(table.sparse_mask(make_selected_rows({-9, 4, 6}, Floats(3), 0)).values()),
              (Floats{3, 3, 0}));
    EXPECT_THAT(get_error_message([&] { table.assign_all(Floats{1}); }),
                HasSubstr("requires keys"));
    const auto get_creation_error = [&](TableOptions options) {
      options.name = "other";
      return get_error_message([&] { cluster.table(options); });
    };
    EXPECT_THAT(get_creation_error({.rows = 5, .dim = 1, .hashed = Hashed{}}),
                HasSubstr("rows must be 0"));
    EXPECT_THAT(get_creation_error({.dim = 1, .device = Device::cuda(), .hashed = Hashed{}}),
                HasSubstr("on the host"));
    EXPECT_THAT(get_creation_error(make_hashed_table_options({.admit_after = 0})),
                HasSubstr("admit_after"));
    EXPECT_THAT(get_creation_error(make_hashed_table_options({.evict_after = 0})),
                HasSubstr("evict_after"));
  });
}

TEST_P(ClusterHashedTable, LoadSkipsEvictableKeys) {
  constexpr std::int64_t kKeyCount = 20'000;
  run_once([&] {
    const Ids all_keys = make_key_range(0, 2 * kKeyCount);
    Cluster non_evicting_cluster = Cluster::local();
    const Table saved_table = non_evicting_cluster.table(make_hashed_table_options({}, 64));
    saved_table.assign(all_keys, Floats(2 * kKeyCount * 64, 1));
    non_evicting_cluster.step(saved_table.lookup(make_key_range(0, kKeyCount)),
                              Floats(kKeyCount * 64, -1));
    non_evicting_cluster.save(get_path("c"));

    Cluster evicting_cluster = Cluster::local();
    const Table table = evicting_cluster.table(make_hashed_table_options(
        {.evict_after = 1, .memory_limit = kKeyCount * (32 + 4 * 64)}, 64));
    evicting_cluster.load(get_path("c"));
    EXPECT_THAT(read_rows(table, make_key_range(0, kKeyCount)), Each(2));
    EXPECT_THAT(read_rows(table, make_key_range(kKeyCount, kKeyCount)), Each(0));
  });
}

TEST_P(ClusterHashedTable, LoadNewestKeepsNoKeyOfSkippedCorruptCheckpoint) {
  constexpr std::int64_t kKeyCount = 70'000;
  run_once([&] {
    Cluster saving_cluster = Cluster::local();
    const Table saved_table = saving_cluster.table(make_hashed_table_options({}, 256));
    saved_table.assign(Ids{-1}, Floats(256, 1));
    saving_cluster.save_next(get_path("s"), 2);
    saved_table.assign(make_key_range(0, kKeyCount), Floats(kKeyCount * 256, 1));
    const std::string file = get_shard_file_path(saving_cluster.save_next(get_path("s"), 2), 0);
    std::string bytes = read_file(file);
    bytes[bytes.size() - 100] ^= 4;
    write_file(file, bytes);

    Cluster loading_cluster = Cluster::local();
    const Table table = loading_cluster.table(make_hashed_table_options({}, 256));
    loading_cluster.load_newest(get_path("s"), {.weights_only = true});
    EXPECT_THAT(read_rows(table, {-1}), Each(1));
    EXPECT_TRUE(read_rows(table, make_key_range(0, kKeyCount)) == Floats(kKeyCount * 256));
  });
}

// A service accepts checkpoint names, not paths.
using ClusterHashedTableExport = ClusterHashedTable;
INSTANTIATE_ON_TRANSPORTS(ClusterHashedTableExport, kCpuAndGpu, threads, mpi);

TEST_P(ClusterHashedTableExport, MultiChunkTableIsReshardedAndExportedInKeyOrder) {
  constexpr std::int64_t kKeyCount = 70'000;
  const Ids keys = make_key_range(-kKeyCount / 2, kKeyCount);
  Floats weights(kKeyCount * 128);
  std::ranges::iota(weights, 0);
  for (const int server_count : {1, 3, 2}) {
    run_cluster({1, server_count}, [&](Cluster& cluster) {
      TableOptions options = make_hashed_table_options({.admit_after = 2}, 128);
      options.optimizer = RowwiseAdagrad{};
      const Table table = cluster.table(options);
      table.assign(Ids{kKeyCount}, Floats(128, server_count == 1 ? 0 : 1));
      if (server_count == 1) {
        table.assign(keys, weights);
        cluster.step(table.lookup(Ids{kKeyCount + 1}), Floats(128, 1));
      } else {
        table.assign(Ids{kKeyCount + 2}, Floats(128, 1));
        cluster.load(get_path("c"));
      }
      EXPECT_TRUE(to_floats(table.lookup(keys).values()) == weights);
      EXPECT_THAT(read_rows(table, {kKeyCount, kKeyCount + 1, kKeyCount + 2}), Each(0));
      cluster.save(get_path("c"));
    });
  }
  run_once([&] {
    Cluster limited_cluster = Cluster::local();
    TableOptions options = make_hashed_table_options({.memory_limit = 1 << 20}, 128);
    limited_cluster.table(options);
    EXPECT_THROW(limited_cluster.load(get_path("c"), {.weights_only = true}), OutOfMemory);

    const std::string cli_path = get_program_path("gradshard");
    EXPECT_THAT(run_command(cli_path + " inspect " + get_path("c")).output,
                HasSubstr("70002 keys"));
    ASSERT_EQ(run_command(cli_path + " export " + get_path("c") + " --table items --output " +
                          get_path("e.safetensors"))
                  .status,
              0);
    const auto file = detail::File::open(get_path("e.safetensors"));
    const auto header = detail::SafetensorsHeader::read(file);
    EXPECT_EQ(header.at("weight").shape, (Shape{kKeyCount + 1, 128}));
    EXPECT_TRUE(file.read_text(header.at("keys").offset, 8 * kKeyCount) ==
                std::string_view(reinterpret_cast<const char*>(keys.data()), 8 * kKeyCount));
    EXPECT_TRUE(file.read_text(header.at("weight").offset, 512 * kKeyCount) ==
                std::string_view(reinterpret_cast<const char*>(weights.data()), 512 * kKeyCount));
  });
}

}  // namespace
}  // namespace gradshard
