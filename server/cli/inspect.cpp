// The `inspect` and `verify` commands.

#include <fmt/format.h>

#include <algorithm>

#include "server/checkpoint/dense_state.h"
#include "server/checkpoint/pending_checkpoint.h"
#include "server/checkpoint/shard_file.h"
#include "server/cli/commands.h"
#include "server/cli/terminal.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail::cli {
namespace {

/// Returns at least one checkpoint, newest first.
std::vector<Path> find_checkpoints(const Path& directory) {
  if (is_checkpoint(directory)) return {directory};
  std::vector<Path> series = list_series_checkpoints(directory);
  if (series.empty())
    throw_file_error(directory / kManifestName,
                     "no such file, so there is no committed checkpoint");
  return series;
}

std::int64_t get_total_file_bytes(const Manifest& manifest) {
  auto bytes = static_cast<double>(manifest.dense_state.byte_count);
  for (const SavedFile& file : manifest.files) bytes += static_cast<double>(file.byte_count);
  return static_cast<std::int64_t>(std::min(bytes, 0x1p62));
}

void verify_file(const Manifest& manifest, int shard_index, Context& context,
                 ProgressBar& progress) {
  const ShardFile file = ShardFile::open(manifest, shard_index);
  for (int table_index = 0; table_index < std::ssize(manifest.tables); ++table_index) {
    for (const Chunk& chunk : split_into_chunks(manifest, table_index, shard_index)) {
      file.read_chunk(chunk,
                      allocate_slot_buffer(context, manifest.tables[table_index], chunk.size()),
                      context.get_thread_pool());
      progress.add_bytes(chunk.size() * manifest.tables[table_index].get_row_bytes());
    }
  }
}

/// Returns the first error of each corrupt file.
std::vector<std::string> find_checkpoint_errors(const Path& directory) {
  std::vector<std::string> errors;
  const auto capture_error_message = [&](FunctionRef<void()> check) {
    try {
      check();
    } catch (const Error& error) {
      errors.emplace_back(error.what());
    }
  };
  capture_error_message([&] {
    const Manifest manifest = Manifest::read(directory);
    Workspace workspace;
    ProgressBar progress("Verifying", get_total_file_bytes(manifest));
    for (int shard_index = 0; shard_index < manifest.get_shard_count(); ++shard_index) {
      capture_error_message(
          [&] { verify_file(manifest, shard_index, workspace.context(), progress); });
    }
    check_dense_state_file(manifest);
    verify_dense_state(manifest, [&](int chunk_index) {
      std::string chunk = read_dense_state_chunk(manifest, chunk_index);
      progress.add_bytes(std::ssize(chunk));
      return chunk;
    });
  });
  return errors;
}

}  // namespace

Manifest open_checkpoint(const Path& directory) {
  return Manifest::read(find_checkpoints(directory).front());
}

void inspect_checkpoint(const Path& directory) {
  const Manifest manifest = open_checkpoint(directory);
  fmt::print("Checkpoint  {}\n", escape_control_characters(manifest.directory.string()));
  if (manifest.directory != directory)
    fmt::print("Series      the newest of {}\n", list_series_checkpoints(directory).size());
  fmt::print("Step        {}\nWorkers     {}\nShards      {}\nSize        {}\n\n", manifest.step,
             manifest.blobs.size(), manifest.get_shard_count(),
             format_byte_count(static_cast<double>(get_total_file_bytes(manifest))));
  TextTable rows{{"table", "rows", "dim", "optimizer", "rate", "steps", "size"}};
  for (const SavedTable& table : manifest.tables) {
    const TableOptions& options = table.options;
    rows.push_back({escape_control_characters(options.name),
                    fmt::format("{}{}", table.get_row_count(), options.hashed ? " keys" : ""),
                    format_dim(options),
                    table.is_imported ? "any" : get_optimizer_name(options.optimizer),
                    table.is_imported ? "-" : fmt::format("{:g}", table.learning_rates.front()),
                    fmt::to_string(table.step_count),
                    format_byte_count(static_cast<double>(table.get_row_count()) *
                                      static_cast<double>(table.get_row_bytes()))});
  }
  print_table(rows);
}

bool verify_checkpoints(const Path& directory) {
  bool are_all_valid = true;
  for (const Path& checkpoint : find_checkpoints(directory)) {
    const std::vector<std::string> errors = find_checkpoint_errors(checkpoint);
    for (const std::string& message : errors)
      fmt::print("{}\n", escape_control_characters(message));
    if (errors.empty()) fmt::print("{}: valid\n", escape_control_characters(checkpoint.string()));
    are_all_valid &= errors.empty();
  }
  return are_all_valid;
}

}  // namespace gradshard::detail::cli
