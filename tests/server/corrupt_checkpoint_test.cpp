#include <array>
#include <filesystem>

#include "core/io/checksum.h"
#include "server/checkpoint/pending_checkpoint.h"
#include "tests/support/checkpoint_fixture.h"

namespace gradshard {
namespace {

namespace fs = std::filesystem;

class ClusterCorruption : public CheckpointTest {
 protected:
  void train_and_save(const std::string& name) {
    run_cluster({1, 2}, [&](Cluster& cluster) {
      run_training_steps(cluster, make_tables(cluster), 0, 2);
      cluster.save(get_path(name));
    });
  }

  static void flip_bit(const std::string& file, std::size_t offset_from_end) {
    std::string bytes = read_file(file);
    bytes[bytes.size() - 1 - offset_from_end] ^= 4;
    write_file(file, bytes);
  }

  /// Replaces `old_text` with `new_text`, and recomputes the checksum.
  static void edit_manifest(const std::string& file, const std::string& old_text,
                            const std::string& new_text) {
    std::string text = read_file(file);
    text.replace(text.find(old_text), old_text.size(), new_text);
    const std::string body = text.substr(text.find('\n') + 1);
    write_file(file, text.replace(14, 16,
                                  fmt::format("{:016x}",
                                              detail::compute_checksum(body.data(), body.size()))));
  }

  /// Returns the error message of a load, and checks that the load changed no table.
  template <class Exception = FileError>
  std::string get_load_error(const std::string& name) const {
    Cluster cluster = Cluster::local();
    const auto tables = make_tables(cluster);
    const Bits before = read_weight_bits(tables);
    const std::string message = get_error_message<Exception>([&] { cluster.load(get_path(name)); });
    EXPECT_EQ(read_weight_bits(tables), before);
    return message;
  }
};
INSTANTIATE_ON_TRANSPORTS(ClusterCorruption, kCpuAndGpu, threads, mpi);

TEST_P(ClusterCorruption, LoadThrowsBeforeChangingTablesWhenFileIsTruncatedOrMissing) {
  train_and_save("c");
  run_once([&] {
    const std::string file = get_shard_file_path(get_path("c"), 1);
    const std::string original_bytes = read_file(file);
    for (const std::size_t size :
         {std::size_t{0}, original_bytes.size() / 2, original_bytes.size() - 1}) {
      write_file(file, original_bytes.substr(0, size));
      EXPECT_THAT(get_load_error("c"), HasSubstr(file + ": the file is truncated"));
    }
    fs::remove(file);
    EXPECT_THAT(get_load_error("c"), HasSubstr(file + ": cannot open: No such file"));
    EXPECT_THAT(get_load_error("absent"), HasSubstr(get_path("absent/gradshard.json")));
  });
}

TEST_P(ClusterCorruption, LoadNamesFileWhenAnyByteIsCorrupt) {
  run_cluster({1, 0}, [&](Cluster& cluster) {
    TableOptions options = make_sgd_table_options(3, 2);
    options.optimizer = RowwiseAdagrad{};
    cluster.table(options);
    cluster.save(get_path("c"), {.blob = "x"});
    for (const std::string& file :
         {get_shard_file_path(get_path("c"), 0), get_path("c/gradshard.json")}) {
      for (std::size_t offset = 0; offset < fs::file_size(file); ++offset) {
        flip_bit(file, offset);
        EXPECT_THAT(get_error_message<FileError>([&] { cluster.load(get_path("c")); }),
                    HasSubstr(file + ": corrupt"));
        flip_bit(file, offset);
      }
    }
    cluster.load(get_path("c"));
  });
}

TEST_P(ClusterCorruption, SaveNextDoesNotCountCheckpointThatWasTruncatedAfterItsValidation) {
  run_cluster({1, 0}, [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(1));
    for (int i = 0; i < 4; ++i) cluster.save_next(get_path("s"), 3);
    fs::resize_file(get_shard_file_path(get_path("s/checkpoint-000004"), 0), 1);
    cluster.save_next(get_path("s"), 3);
    EXPECT_TRUE(fs::exists(get_path("s/checkpoint-000002")));
    cluster.save_next(get_path("s"), 3);
    EXPECT_FALSE(fs::exists(get_path("s/checkpoint-000002")));
  });
}

TEST_P(ClusterCorruption, LoadNewestSkipsCorruptCheckpointAndThrowsWhenAllAreCorrupt) {
  run_cluster({2, 0}, [&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    const auto corrupt_checkpoint = [&](const std::string& checkpoint) {
      if (cluster.rank() == 0) flip_bit(get_shard_file_path(checkpoint, 1), 9);
    };
    run_training_steps(cluster, tables, 0, 1);
    const Bits first_weights = read_weight_bits(tables);
    const std::string first_directory = cluster.save_next(get_path("s"), 5);
    run_training_steps(cluster, tables, 1, 2);
    const std::string second_directory = cluster.save_next(get_path("s"), 5);
    corrupt_checkpoint(second_directory);
    EXPECT_EQ(cluster.load_newest(get_path("s"))->folder, first_directory);
    EXPECT_EQ(read_weight_bits(tables), first_weights);
    corrupt_checkpoint(first_directory);
    EXPECT_THAT(get_error_message<FileError>([&] { cluster.load_newest(get_path("s")); }),
                HasSubstr(second_directory));
  });
}

TEST_P(ClusterCorruption, CorruptCheckpointWithOtherTablesIsSkippedAndNotCountedForRetention) {
  run_cluster({1, 0}, [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(2)).assign_all(Floats{1, 2});
    cluster.save_next(get_path("s"), 2);
  });
  run_cluster({1, 0}, [&](Cluster& cluster) {
    cluster.table(make_sgd_table_options(3)).assign_all(Floats{7, 8, 9});
    cluster.table(make_sgd_table_options(1, 1, "extra"));
    flip_bit(get_shard_file_path(cluster.save_next(get_path("s"), 2), 0), 0);
  });
  run_cluster({2, 2}, [&](Cluster& cluster) {
    const Table table = cluster.table(make_sgd_table_options(3));
    EXPECT_EQ(cluster.load_newest(get_path("s"))->folder, get_path("s/checkpoint-000001"));
    EXPECT_EQ(read_all_rows(table), (Floats{1, 2, 0}));
    cluster.save_next(get_path("s"), 2);
    EXPECT_EQ(cluster.load(get_path("s/checkpoint-000001")).step, 0);
  });
}

TEST_P(ClusterCorruption, LoadNewestThrowsWhenManifestIsMissing) {
  run_cluster({1, 0}, [&](Cluster& cluster) {
    make_tables(cluster);
    const fs::path saved_directory = cluster.save_next(get_path("s"), 2);
    const std::string shard_path = get_shard_file_path(saved_directory, 0);
    fs::remove(saved_directory / "gradshard.json");
    EXPECT_THAT(get_error_message<FileError>([&] { cluster.load_newest(get_path("s")); }),
                HasSubstr("000001/gradshard.json"));
    cluster.save_next(get_path("s"), 2);
    EXPECT_TRUE(fs::exists(shard_path));
  });
}

TEST_P(ClusterCorruption, DataWithoutManifestIsKeptUntilNextSaveCommits) {
  train_and_save("c");
  run_once([&] {
    const std::string shard_path = get_shard_file_path(get_path("c"), 0);
    fs::remove(get_path("c/gradshard.json"));
    std::ignore = detail::PendingCheckpoint(get_path("c"), std::nullopt);
    EXPECT_TRUE(fs::exists(shard_path));
    Cluster::local().save(get_path("c"));
    EXPECT_FALSE(fs::exists(shard_path));
  });
}

TEST_P(ClusterCorruption, LoadRejectsManifestWithInvalidSizesOrPaths) {
  train_and_save("c");
  run_once([&] {
    const std::string manifest = get_path("c/gradshard.json");
    const std::string original_bytes = read_file(manifest);
    const std::vector<std::array<std::string, 3>> edits{
        {R"("rows": 101)", R"("rows": 17592186044416)", "too large"},
        {R"("rows": 101)", R"("rows": 1e300)", "rows"},
        {R"("dim": 3)", R"("dim": -3)", "dim"},
        {R"("dim": 3)", R"("dim": 3.5)", "dim"},
        {R"("block_rows": )", R"("block_rows": 99999)", "block_rows"},
        {R"("step": 2)", R"("step": -2)", "step"},
        {R"("data": ")", R"("data": "../c/)", "not a valid data directory name"},
        {R"("data": ")", R"("data": ")" + get_path("c/"), "not a valid data directory name"},
        {R"("files": [)", R"("files": [], "other": [)", "0 files"},
        {"rule 1", "rule 0", "two tables"},
        {R"("seed": 0)", R"("seed": )" + std::string(99'999, '[') + std::string(99'999, ']'),
         "nested"}};
    for (const auto& [old_text, new_text, expected_message] : edits) {
      edit_manifest(manifest, old_text, new_text);
      EXPECT_THAT(get_load_error("c"), AllOf(HasSubstr(manifest), HasSubstr(expected_message)));
      write_file(manifest, original_bytes);
    }
    edit_manifest(manifest, R"("version": 1)", R"("version": 4)");
    EXPECT_THAT(get_load_error<InvalidArgument>("c"),
                AllOf(HasSubstr(manifest), HasSubstr("format version 4")));
  });
}

TEST_P(ClusterCorruption, LoadThrowsAndKeepsTableWhenDimDiffersOrRowsAreTooFew) {
  train_and_save("s/checkpoint-000001");
  for (const auto& [options, expected_message] :
       {std::pair{make_sgd_table_options(101, 4, "rule 0"), "dim 3, but the cluster's has 4"},
        {make_sgd_table_options(100, 3, "rule 0"), "rows 101, but the cluster's has 100"}}) {
    run_cluster({2, 1}, [&, &options = options,
                         expected_message = expected_message](Cluster& cluster) {
      const Table table = cluster.table(options);
      EXPECT_THAT(get_error_message([&] { cluster.load_newest(get_path("s")); }),
                  AllOf(HasSubstr("gradshard.json: table 'rule 0'"), HasSubstr(expected_message)));
      EXPECT_THAT(read_all_rows(table), testing::Each(0));
    });
  }
}

TEST_P(ClusterCorruption, SaveThrowsWhenAnotherJobLocksDirectory) {
  train_and_save("c");
  run_once([&] {
    const detail::PendingCheckpoint other_job(get_path("c"), std::nullopt);
    EXPECT_THAT(get_error_message<FileError>([&] { Cluster::local().save(get_path("c")); }),
                HasSubstr("another job"));
    EXPECT_EQ(Cluster::local().load(get_path("c")).step, 2);
  });
}

}  // namespace
}  // namespace gradshard
