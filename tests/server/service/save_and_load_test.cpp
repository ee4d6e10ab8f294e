// What a service's saves and loads may write, and how large their requests are.

#include <filesystem>
#include <numeric>

#include "server/durability/checkpoint_transaction.h"
#include "tests/support/service_fixture.h"

namespace gradshard {
namespace {

using ServiceSaveAndLoad = ServiceTest;
INSTANTIATE_ON_DEVICES(ServiceSaveAndLoad, kCpuOnly);

TEST_P(ServiceSaveAndLoad, CheckpointsArePrivateToTheirOwner) {
  using std::filesystem::perms;
  start_shards(1);
  Cluster cluster = connect_to_service();
  cluster.save("new");
  cluster.save_next("series", 1);
  std::filesystem::create_directory(get_path("saved/existing"));
  std::filesystem::permissions(get_path("saved/existing"), perms::all);
  cluster.save("existing");
  for (const std::string name : {"", "new", "series", "existing"})
    EXPECT_EQ(std::filesystem::status(get_path("saved/" + name)).permissions(), perms::owner_all)
        << name;
}

TEST_P(ServiceSaveAndLoad, BlobsMayTogetherExceedMaxRequest) {
  start_shards(2, "--max-request 100KiB");
  run_workers({.workers = 3}, [](Cluster& cluster) {
    const auto make_blob = [](int rank) { return std::string(64 << 10, static_cast<char>(rank)); };
    cluster.table(make_sgd_table_options(1));
    cluster.save("c", {.blob = make_blob(cluster.rank())});
    EXPECT_TRUE(cluster.load("c").blobs == (std::vector{make_blob(0), make_blob(1), make_blob(2)}));
  });
}

TEST_P(ServiceSaveAndLoad, BlobOverMaxRequestIsRejectedAndLeavesNoData) {
  start_shards(1, "--max-request 8KiB");
  run_workers({.workers = 2}, [&](Cluster& cluster) {
    const SaveOptions options{.blob = std::string(cluster.rank() * 10'000L, 'x')};
    EXPECT_THAT(get_error_message([&] { cluster.save("c", options); }), HasSubstr("at most 8192"));
    EXPECT_EQ(cluster.step().step, 1);
    EXPECT_EQ(list_entry_names(get_path("saved/c")), std::vector<std::string>{"gradshard.lock"});
  });
}

TEST_P(ServiceSaveAndLoad, LoadOverTableMemoryCreatesNoTable) {
  {
    Cluster cluster = Cluster::local();
    for (const char* name : {"a", "b"}) cluster.table(make_sgd_table_options(1000, 1, name));
    cluster.save(get_path("saved/c"));
  }
  start_shards(1, "--table-memory 6000");
  Cluster cluster = connect_to_service();
  EXPECT_THAT(get_error_message<OutOfMemory>([&] { cluster.load("c"); }),
              HasSubstr("table 'b' does not fit"));
  EXPECT_THROW(cluster.find_table("a"), InvalidArgument);
  cluster.load("c", {.tables = {{"b"}}});
}

// Two engines order the same keys differently, so a second write would change the file.
TEST_P(ServiceSaveAndLoad, ReplayedSaveReportsFinishedFileAndNeverWritesToCommittedCheckpoint) {
  using namespace detail;
  const TableOptions options{.name = "keys", .dim = 1, .hashed = Hashed{}};
  Manifest manifest{get_path("c"), "data-0123456789abcdef"};
  manifest.files.resize(1);
  manifest.add_table(options);
  std::filesystem::create_directories(manifest.get_shard_path(0).parent_path());
  const Request request{{detail::Operation::save}, CheckpointRequest{manifest}.encode()};
  const auto run_save = [&](bool is_replayed) {
    Workspace workspace(1);
    ShardEngine engine(workspace.context(), {});
    engine.create_table(options).value();
    Ids keys(100);
    std::ranges::iota(keys, 0);
    engine.get_table(0).assign_weights(workspace.context(), keys, Tensor(Floats(100, 1), {100, 1}));
    CheckpointTransaction save({0, 1}, request, is_replayed);
    for (;;) {
      if (const auto reply = save.process_chunk(engine, {})) return reply->payload;
    }
  };
  write_file(manifest.get_shard_path(0).string() + ".partial", "from before a crash");
  const std::string result = run_save(true);
  const std::string bytes = read_file(manifest.get_shard_path(0));
  EXPECT_EQ(run_save(true), result);
  EXPECT_THAT(run_save(false), HasSubstr("the file exists"));
  EXPECT_TRUE(read_file(manifest.get_shard_path(0)) == bytes);

  SaveResult::decode(result).add_to_manifest(manifest, 0);
  write_file(manifest.get_path(), manifest.serialize_json());
  Cluster::local().load(get_path("c"));
  std::filesystem::remove(manifest.get_shard_path(0));
  EXPECT_THAT(run_save(true), HasSubstr("missing from a committed checkpoint"));
  EXPECT_TRUE(std::filesystem::is_empty(manifest.get_shard_path(0).parent_path()));
}

}  // namespace
}  // namespace gradshard
