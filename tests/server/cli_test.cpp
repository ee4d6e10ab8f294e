#include <cmath>
#include <filesystem>

#include "core/io/safetensors.h"
#include "tests/support/checkpoint_fixture.h"

namespace gradshard {
namespace {

using testing::ContainsRegex;

class Cli : public CheckpointTest {
 protected:
  static std::string run_gradshard(const std::string& arguments, int expected_status = 0) {
    const CommandResult result = run_command(get_program_path("gradshard") + " " + arguments);
    EXPECT_EQ(result.status, expected_status) << arguments << "\n" << result.output;
    return result.output;
  }

  template <class T>
  static std::string to_bytes(const std::vector<T>& values) {
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
  }

  static std::string make_npy_file(const std::string& type, const std::string& order,
                                   const std::string& shape, const std::string& data) {
    std::string text =
        "{'descr': '" + type + "', 'fortran_order': " + order + ", 'shape': " + shape + ", }";
    text.resize(117, ' ');
    return std::string("\x93NUMPY\1\0v\0", 10) + text + "\n" + data;
  }

  std::string import_file(const std::string& bytes, int expected_status = 0,
                          const std::string& flags = "") const {
    std::filesystem::remove_all(get_path("imported"));
    write_file(get_path("input"), bytes);
    return run_gradshard(
        "import " + get_path("imported") + " --table items --input " + get_path("input") + flags,
        expected_status);
  }

  Floats import_and_read_weights(const std::string& bytes, const std::string& flags = "") const {
    import_file(bytes, 0, flags);
    Cluster cluster = Cluster::local();
    const Table table =
        cluster.table({.name = "items", .rows = 2, .dim = 3, .optimizer = Adam{.lr = 0.5}});
    cluster.load(get_path("imported"));
    EXPECT_EQ(table.learning_rate(), 0.5);
    return read_all_rows(table);
  }
};
INSTANTIATE_ON_DEVICES(Cli, kCpuOnly);

TEST_P(Cli, InspectAndVerifyReportEachCheckpointOfSeries) {
  run_cluster({1, 3}, [&](Cluster& cluster) {
    run_training_steps(cluster, make_tables(cluster), 0, 3);
    cluster.table(make_sgd_table_options(1, 1, "\033[2J"));
    cluster.save_next(get_path("s"), 2);
    cluster.save_next(get_path("s"), 2);
  });
  EXPECT_THAT(run_gradshard("inspect " + get_path("s")),
              AllOf(HasSubstr("checkpoint-000002"), ContainsRegex("Step +3\nWorkers +1\nShards +3"),
                    ContainsRegex("rule 3 +101 +3 +adam +0.07 +3 +3.6 kB"), HasSubstr("\\x1b[2J")));
  EXPECT_THAT(run_gradshard("verify " + get_path("s")),
              ContainsRegex("000002: valid\n.*000001: valid"));

  const std::string corrupt_file = get_shard_file_path(get_path("s/checkpoint-000001"), 0);
  const std::string missing_file = get_shard_file_path(get_path("s/checkpoint-000001"), 2);
  std::string bytes = read_file(corrupt_file);
  bytes[bytes.size() - 99] ^= 1;
  write_file(corrupt_file, bytes);
  std::filesystem::remove(missing_file);
  EXPECT_THAT(run_gradshard("verify " + get_path("s"), 1),
              AllOf(HasSubstr("000002: valid"), HasSubstr(corrupt_file), HasSubstr(missing_file)));
  EXPECT_THAT(run_gradshard("inspect " + get_path("absent"), 1),
              HasSubstr("no committed checkpoint"));
}

TEST_P(Cli, ExportWritesRowOrderAndImportRestoresWeights) {
  Floats weights;
  run_cluster({1, 3}, [&](Cluster& cluster) {
    weights = read_all_rows(
        cluster.table({.name = "items", .rows = 100'003, .dim = 17, .optimizer = Adam{}}));
    cluster.save(get_path("c"));
  });
  const std::string export_command = "export " + get_path("c") + " --table items --output ";
  run_gradshard(export_command + get_path("w.safetensors"));
  EXPECT_TRUE(to_floats(load<Tensor>(get_path("w.safetensors"))) == weights);
  run_gradshard(export_command + get_path("w.npy"));
  EXPECT_TRUE(read_file(get_path("w.npy")) ==
              make_npy_file("<f4", "False", "(100003, 17)", to_bytes(weights)));
  EXPECT_THAT(run_gradshard(export_command + get_path("w.csv"), 1), HasSubstr(".npy"));
  EXPECT_THAT(
      run_gradshard("export " + get_path("c") + " --table users --output " + get_path("w.npy"), 1),
      HasSubstr("only 'items'"));

  const std::string tables =
      " --table a --input " + get_path("w.npy") + " --table b --input " + get_path("w.safetensors");
  EXPECT_THAT(run_gradshard("import " + get_path("c") + tables, 1),
              HasSubstr("contains a checkpoint"));
  run_gradshard("import " + get_path("d") + tables);
  run_cluster({1, 2}, [&](Cluster& cluster) {
    cluster.load(get_path("d"));
    for (const char* name : {"a", "b"})
      EXPECT_TRUE(read_all_rows(cluster.find_table(name)) == weights);
  });
}

TEST_P(Cli, ImportConvertsEveryFloatTypeAndOrder) {
  const Floats expected{1, -2, 0.5, 0, 0x1p-20, 3};
  EXPECT_EQ(import_and_read_weights(make_npy_file("<f8", "False", "(2, 3)",
                                                  to_bytes<double>({1, -2, 0.5, 0, 0x1p-20, 3}))),
            expected);
  EXPECT_EQ(import_and_read_weights(make_npy_file("<f4", "True", "(2, 3)",
                                                  to_bytes<float>({1, 0, -2, 0x1p-20, 0.5, 3}))),
            expected);
  EXPECT_EQ(import_and_read_weights(
                make_npy_file("<f2", "False", "(2, 3)",
                              to_bytes<std::uint16_t>({0x3c00, 0xc000, 0x3800, 0, 16, 0x4200}))),
            expected);

  const std::string header =
      R"({"bias":{"dtype":"BOOL","shape":[1],"data_offsets":[0,1]},"w":{"dtype":"BF16","shape":[2,3],"data_offsets":[1,13]}})";
  const std::string model = to_bytes<std::uint64_t>({header.size()}) + header + std::string(1, 1) +
                            to_bytes<std::uint16_t>({0x3f80, 0xc000, 0x3f00, 0, 0x3580, 0x4040});
  EXPECT_EQ(import_and_read_weights(model, " --array w"), expected);
  EXPECT_THAT(import_file(model, 1), HasSubstr("--array must name one of its matrices: w (2, 3)"));
}

TEST_P(Cli, ImportReportsErrorAndCreatesNoCheckpointWhenInputIsInvalid) {
  const std::string six_floats = to_bytes(Floats(6));
  const std::vector<std::pair<std::string, std::string>> cases{
      {"1,2,3\n4,5,6\n", "neither"},
      {"1 2 3\n4 5 6\n", "the first column is ambiguous"},
      {"a 1 2\nb 1\n", "line 2: expected a word and 2 numbers, but 1"},
      {"a 1 2\nb 1 2 3\n", "line 2: expected a word and 2 numbers, but 3"},
      {"3 2\na 1 2\nb 1 2\n", "declares 3 words, but the file has 2"},
      {"1 2\na 0,5 1,25\n", "line 2: expected a number, got '1,25'"},
      {"a 1 2\nb 1 1e60\n", "row 1, column 1"},
      {"1 7\na " + six_floats, "row 0 is truncated"},
      {"\xba\x16\x4f\x2f", "fastText model"},
      {make_npy_file("<i4", "False", "(2, 3)", six_floats), "<i4"},
      {make_npy_file(">f4", "False", "(2, 3)", six_floats), ">f4"},
      {make_npy_file("<f4", "False", "(6,)", six_floats), "shape (6)"},
      {make_npy_file("<f4", "False", "(999999999999, 3)", six_floats), "24 bytes"},
      {make_npy_file("<f4", "False", "(0, 3)", ""), "rows"},
      {make_npy_file("<f4", "False", "(2, 3)", to_bytes<float>({0, 0, 0, 0, NAN, 0})),
       "row 1, column 1"}};
  for (const auto& [bytes, expected_error] : cases) {
    EXPECT_THAT(import_file(bytes, 1), HasSubstr(expected_error));
    EXPECT_FALSE(Cluster::local().load_newest(get_path("imported")));
  }
}

TEST_P(Cli, ImportRestoresExportedInfinity) {
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(make_sgd_table_options(2));
  table.assign_all(Floats{-INFINITY, 1});
  cluster.save(get_path("c"));
  run_gradshard("export " + get_path("c") + " --table items --output " + get_path("w.safetensors"));
  import_file(read_file(get_path("w.safetensors")));
  Cluster restored = Cluster::local();
  restored.load(get_path("imported"));
  EXPECT_EQ(read_all_rows(restored.find_table("items")), (Floats{-INFINITY, 1}));
}

TEST_P(Cli, ImportRestoresExportedKeysAndDtype) {
  const Floats weights{1, -2, 0.5, 0, 65280, 3};
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const bool is_hashed : {false, true}) {
      const Ids ids = is_hashed ? Ids{INT64_MAX, -7} : Ids{1, 0};
      Cluster cluster = Cluster::local();
      cluster
          .table({.name = "items",
                  .rows = is_hashed ? 0 : 2,
                  .dim = 3,
                  .dtype = dtype,
                  .hashed = is_hashed ? std::optional(Hashed{}) : std::nullopt})
          .assign(ids, Tensor(weights, {2, 3}));
      cluster.save(get_path("c"));
      run_gradshard("export " + get_path("c") + " --table items --output " +
                    get_path("w.safetensors"));
      if (!is_hashed) EXPECT_EQ(load<Tensor>(get_path("w.safetensors")).shape(), (Shape{2, 3}));
      import_file(read_file(get_path("w.safetensors")));
      run_cluster({1, 2}, [&](Cluster& restored) {
        restored.load(get_path("imported"));
        const Table table = restored.find_table("items");
        EXPECT_EQ(table.options().dtype, dtype);
        EXPECT_EQ(table.options().hashed.has_value(), is_hashed);
        EXPECT_EQ(to_floats(table.lookup(ids).values()), weights);
      });
    }
  }
}

TEST_P(Cli, ImportAcceptsEmptyHashedTableAndRejectsInvalidKeys) {
  Cluster cluster = Cluster::local();
  cluster.table({.name = "items", .dim = 3, .hashed = Hashed{}});
  cluster.save(get_path("c"));
  run_gradshard("export " + get_path("c") + " --table items --output " + get_path("w.safetensors"));
  EXPECT_THAT(import_file(read_file(get_path("w.safetensors"))), HasSubstr("0 keys"));

  const auto make_file = [](const Ids& keys) {
    detail::SafetensorsHeader header{
        {{"keys", DType::int64, {std::ssize(keys)}}, {"weight", DType::float32, {3, 1}}}};
    return header.assign_offsets_and_serialize() + to_bytes(keys) + to_bytes(Floats(3));
  };
  EXPECT_THAT(import_file(make_file({5, 2, 5}), 1), HasSubstr("5 is repeated"));
  EXPECT_THAT(import_file(make_file({5, 2}), 1), HasSubstr("one int64 in 'keys' per row"));
}

TEST_P(Cli, ImportRejectsValueOutsideTableDtype) {
  const std::string file = make_npy_file("<f4", "False", "(1, 2)", to_bytes<float>({1, 70000}));
  EXPECT_THAT(import_file(file, 1, " --dtype float16"),
              HasSubstr("row 0, column 1 is 70000, which is not a finite float16"));
  EXPECT_FALSE(Cluster::local().load_newest(get_path("imported")));
  EXPECT_THAT(import_file(file, 0, " --dtype bfloat16"), HasSubstr("2 bfloat16"));
  EXPECT_THAT(import_file(file, 1, " --dtype int32"), HasSubstr("--dtype must be"));
}

TEST_P(Cli, LoadRejectsImportedValueOutsideTableDtype) {
  import_file(make_npy_file("<f4", "False", "(1, 2)", to_bytes<float>({1, 70000})));
  Cluster cluster = Cluster::local();
  const Table table = cluster.table(
      {.name = "items", .rows = 1, .dim = 2, .init = Zeros{}, .dtype = DType::float16});
  EXPECT_THROW(cluster.load(get_path("imported")), InvalidArgument);
  EXPECT_EQ(read_all_rows(table), Floats(2));
}

TEST_P(Cli, ImportVerifiesChecksumOfTensorFile) {
  const Floats weights{1, -2, 0.5, 0, 4, 3};
  save(get_path("w.safetensors"), Tensor(weights, {2, 3}));
  std::string bytes = read_file(get_path("w.safetensors"));
  EXPECT_EQ(import_and_read_weights(bytes), weights);
  bytes.back() ^= 1;
  EXPECT_THAT(import_file(bytes, 1), HasSubstr("checksum"));
}

TEST_P(Cli, ImportReadsWordVectorsAndKeepsWords) {
  const Floats expected{1, -2, 0.5, 0, 0.25, 3};
  const std::string first_vector = to_bytes<float>({1, -2, 0.5});
  const std::string second_vector = to_bytes<float>({0, 0.25, 3});
  const std::string binary = "2 3\n1 " + first_vector + "\ncaf\u00e9 " + second_vector + "\n";
  write_file(get_path("vectors.bin"), binary);
  ASSERT_EQ(run_command("gzip " + get_path("vectors.bin")).status, 0);
  for (const std::string& bytes : std::vector<std::string>{
           "1 1 -2 0.5\ncaf\u00e9 1e-60 .25 3\n", "2 3\n1 1 -2 0.5 \ncaf\u00e9 0 0.25 3 \n",
           "\ufeff2 3\r\n1\t1\t-2\t5e-1\r\n\r\ncaf\u00e9  0 0.25 3", binary,
           fmt::format("2 3\n1 {}caf\u00e9 {}", first_vector, second_vector),
           read_file(get_path("vectors.bin.gz"))}) {
    EXPECT_EQ(import_and_read_weights(bytes), expected);
    EXPECT_EQ(read_file(get_path("imported/items.words")), "1\ncaf\u00e9\n");
  }
  EXPECT_EQ(import_and_read_weights(". . . 1 -2 0.5\rat a@b.c 0 0.25 3\r"), expected);
  EXPECT_EQ(read_file(get_path("imported/items.words")), ". . .\nat a@b.c\n");
}

TEST_P(Cli, EstimatePrintsMemoryPerShard) {
  EXPECT_THAT(run_gradshard("estimate --table 40000000x64:adam --table 1000000x8:rowwise_adagrad "
                            "--shards 4 --ids 100000"),
              AllOf(ContainsRegex("adam +2.6 GB +5.1 GB +7.7 GB"),
                    ContainsRegex("adagrad +8.0 MB +1.0 MB +9.0 MB"),
                    ContainsRegex("at most +278.4 MB\ntotal +8.0 GB")));
  for (const char* invalid_table : {"10x4", "10x4:adamw", "4e7x64:sgd", "x4:sgd"}) {
    EXPECT_THAT(run_gradshard(std::string("estimate --table ") + invalid_table, 1),
                HasSubstr(invalid_table));
  }
}

TEST_P(Cli, DoctorDescribesMachineWithAndWithoutMpirun) {
  EXPECT_THAT(run_gradshard("doctor"), AllOf(ContainsRegex("\nMPI +[A-Z]"), HasSubstr("CUDA"),
                                             HasSubstr("cores"), HasSubstr("Transport")));
  EXPECT_THAT(
      run_command(make_mpirun_command(2) + get_program_path("gradshard") + " doctor").output,
      ContainsRegex("Rank 1 +on .*cores"));
  for (const char* command : {"export", "import", "estimate"})
    EXPECT_THAT(run_gradshard(std::string(command) + " --help"), HasSubstr("Example"));
}

TEST_P(Cli, DefaultMemoryLimitsDivideBudget) {
  const ScopedEnvironmentVariable budget("GRADSHARD_MEMORY_BUDGET", "8000000");
  EXPECT_THAT(run_gradshard("serve --help"),
              AllOf(ContainsRegex("--request-memory SIZE[^0-9]*1000000[^0-9]"),
                    ContainsRegex("--table-memory SIZE[^0-9]*6000000[^0-9]")));
}

TEST_P(Cli, SaveWritesShardFilesAsSafetensors) {
  Cluster cluster = Cluster::local();
  make_tables(cluster);
  cluster.save(get_path("c"));
  const auto header =
      detail::SafetensorsHeader::read(detail::File::open(get_shard_file_path(get_path("c"), 0)));
  EXPECT_EQ(header.at("3.rows").shape, (Shape{101, 3, 3}));
  EXPECT_EQ(header.at("2.accumulators").shape, Shape{101});
}

// Two servers saved the fixture after steps 0 to 3. See tests/fixtures/README.md.
TEST_P(Cli, VerifyAndLoadAcceptVersion1Checkpoint) {
  const std::string fixture = GRADSHARD_FIXTURES "/checkpoint-v1";
  EXPECT_THAT(run_gradshard("verify " + fixture), HasSubstr("valid"));
  run_with_one_worker([&](Cluster& cluster) {
    const auto tables = make_tables(cluster);
    EXPECT_EQ(cluster.load(fixture).blobs, std::vector<std::string>{"position 4"});
    run_training_steps(cluster, tables, 4, 8);
    EXPECT_EQ(read_weight_bits(tables), read_expected_weights("checkpoint-v1"));
  });
}

}  // namespace
}  // namespace gradshard
