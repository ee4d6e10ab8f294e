#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "server/checkpoint/manifest.h"
#include "server/service/service.h"

// The commands of the `gradshard` program. Each prints its result, and throws if it fails.

namespace gradshard::detail::cli {

/// Reads the manifest in `directory` or, if that is a series, of its newest checkpoint.
Manifest open_checkpoint(const Path& directory);

void inspect_checkpoint(const Path& directory);
/// Verifies one checkpoint, or every checkpoint of a series. Returns whether all are valid.
bool verify_checkpoints(const Path& directory);

void export_table(const Path& directory, const std::string& table_name, const Path& output_path);

/// Each vector has one element per table, except that `arrays` and `dtypes` may be empty.
struct ImportOptions {
  std::vector<std::string> tables;
  std::vector<std::string> inputs;
  std::vector<std::string> arrays;
  std::vector<std::string> dtypes;
};
void import_tables(const Path& directory, const ImportOptions& options);

struct EstimateOptions {
  std::vector<std::string> tables;  ///< For example, "1000x64:adam".
  std::string checkpoint;
  int shard_count = 1;
  int worker_count = 0;  ///< 0 means `shard_count`.
  std::int64_t id_count = 0;
};
void estimate_memory(const EstimateOptions& options);

struct ServeOptions {
  std::string listen = "127.0.0.1:7070";
  std::string shard = "0/1";
  std::string data_directory;
  std::string checkpoint_directory;
  std::string device = "cpu";
  std::string read_only_checkpoint;
  bool skips_sync = false;
  bool is_in_memory = false;
  double job_timeout_seconds = get_seconds(ServiceOptions().limits.job_timeout);
  double stall_timeout_seconds = get_seconds(ConnectionLimits().stall_timeout);
  /// The options that flags set directly.
  ServiceOptions service;
};
/// Runs until SIGTERM or SIGINT.
void serve_shard(const ServeOptions& options);

/// Returns whether all shards replied.
bool show_status(const std::vector<std::string>& addresses, const std::string& ca_file);

}  // namespace gradshard::detail::cli
