// libFuzzer's target: the readers of requests, logs and manifests, and the code that they call. A
// log or manifest reader may reject its input by throwing Error. A session must not throw.

#include <fmt/format.h>

#include <cstdlib>
#include <deque>

#include "core/io/checksum.h"
#include "server/checkpoint/shard_file.h"
#include "server/durability/log_version_1.h"
#include "server/sessions/dispatcher.h"
#include "tests/fuzz/seeds.h"
#include "tests/support/programs.h"

namespace gradshard::detail {
namespace {

constexpr std::int64_t kMemoryLimitBytes = 1 << 20;

const TemporaryDirectory& get_temporary_directory() {
  static const TemporaryDirectory directory;
  return directory;
}

std::vector<std::string_view> split_at_separators(std::string_view bytes) {
  std::vector<std::string_view> chunks;
  while (!bytes.empty()) {
    chunks.push_back(bytes.substr(0, bytes.find(kSeparator)));
    bytes.remove_prefix(std::min(bytes.size(), chunks.back().size() + kSeparator.size()));
  }
  return chunks;
}

DurableShardOptions make_small_shard_options() {
  return {.engine = {.budget = std::make_shared<MemoryBudget>(kMemoryLimitBytes, "the budget"),
                     .charges_untouched_rows = true},
          .device = Device::cpu(),
          .checkpoint_paths = CheckpointPathResolver(get_temporary_directory() / "root"),
          .shard_instance_id = 0};
}

void fuzz_sessions(Context& context, std::string_view bytes) {
  DurableShard shard(context, make_small_shard_options());
  Dispatcher dispatcher(
      shard, {.max_request_bytes = kMemoryLimitBytes, .request_memory = kMemoryLimitBytes});
  std::deque<MemoryByteStream> streams;
  std::deque<Session> sessions;
  for (const std::string_view chunk : split_at_separators(bytes)) {
    const Access access = sessions.size() < 2 ? Access::write : Access::read;
    dispatcher.add_session(
        sessions.emplace_back(shard, streams.emplace_back(chunk), access, "peer", 64));
  }
  while (dispatcher.process_requests()) continue;
}

void fuzz_recovery(Context& context, InputKind kind, std::string_view bytes) {
  DurableShardOptions options = make_small_shard_options();
  const Path data = options.data_directory.emplace(get_temporary_directory() / "data");
  create_synced_directories(data);
  if (kind == InputKind::log) {
    write_file(data / "log", std::string(bytes));
  } else {
    WriteAheadLog::replace_log(data / "log", [&](WriteAheadLog::AppendRecord append) {
      for (const std::string_view record : split_at_separators(bytes)) {
        if (record.empty()) continue;
        const Tensor body = encode_bytes(context, record.substr(1));
        append(static_cast<signed char>(record.front()), {&body, 1});
      }
    });
  }
  DurableShard shard(context, options);
  while (shard.run_background_task()) continue;
}

void fuzz_manifest(Context& context, std::string_view body) {
  const std::string text = fmt::format("{{\"checksum\": \"{:016x}\",\n{}",
                                       compute_checksum(body.data(), body.size()), body);
  const Manifest manifest = Manifest::parse(get_temporary_directory() / "root/saved", text);
  check_data_files(manifest);
  DurableShard(context, make_small_shard_options()).initialize_from_checkpoint(manifest);
}

}  // namespace
}  // namespace gradshard::detail

// NOLINTBEGIN(readability-identifier-naming,misc-use-internal-linkage): libFuzzer calls them
/// The first argument is the corpus directory.
extern "C" int LLVMFuzzerInitialize(int* /*argc*/, char*** argv) {
  using namespace gradshard::detail;
  setenv("GRADSHARD_LOG", "error", 0);
  const Path corpus = (*argv)[1];
  for (int seed_index = 0;
       const std::string& seed : make_seeds(get_temporary_directory() / "root")) {
    if (is_directory(corpus))
      gradshard::write_file(corpus / fmt::format("seed-{}", seed_index++), seed);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  using namespace gradshard::detail;
  if (size == 0) return -1;
  gradshard::Workspace workspace(1);
  const auto kind = static_cast<InputKind>(data[0]);
  const std::string_view bytes(data + 1, size - 1);
  if (kind == InputKind::sessions) fuzz_sessions(workspace.context(), bytes);
  std::ignore = capture_error([&] {
    if (kind == InputKind::version_1_metadata) decode_version_1_metadata(bytes);
    if (kind == InputKind::version_1_request) upgrade_version_1_request(bytes);
    if (kind == InputKind::manifest) fuzz_manifest(workspace.context(), bytes);
    if (kind == InputKind::log || kind == InputKind::log_records)
      fuzz_recovery(workspace.context(), kind, bytes);
  });
  return 0;
}
// NOLINTEND(readability-identifier-naming,misc-use-internal-linkage)
