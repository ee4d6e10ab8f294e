#pragma once

#include <gradshard/device.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace gradshard {

struct SaveOptions {
  /// Up to 64 KiB of this worker's user data, such as its offset in the dataset.
  std::string blob = {};
  Stream stream = nullptr;
  /// Bytes of any length that all workers share, such as the model's dense parameters. Only those
  /// of the call's first worker are saved.
  std::string dense_state = {};
};

struct LoadOptions {
  /// The tables to load. The default is all in the checkpoint, which must include all of the
  /// cluster's.
  std::optional<std::vector<std::string>> tables = {};
  /// Keeps the optimizer state, learning rates and step counts, so the optimizer may differ.
  bool weights_only = false;
  /// The device for tables that the cluster does not have yet.
  Device device = Device::cpu();
  Stream stream = nullptr;
  /// If false, a table that the checkpoint lacks is left unchanged instead of being an error.
  bool strict = true;
};

struct Loaded {
  std::filesystem::path folder;
  /// The number of completed steps when the checkpoint was saved.
  std::int64_t step = 0;
  /// One blob for each worker that saved the checkpoint.
  std::vector<std::string> blobs;
  std::string dense_state = {};
  /// Without `strict`: the tables that would have been loaded, but are not in the checkpoint.
  std::vector<std::string> missing_tables = {};
  /// The checkpoint's tables that are not in `LoadOptions::tables`.
  std::vector<std::string> skipped_tables = {};
};

}  // namespace gradshard
