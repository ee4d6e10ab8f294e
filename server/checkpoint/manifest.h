#pragma once

#include <gradshard/table_options.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/file.h"
#include "server/storage/shard_table.h"

// docs/checkpoints.md specifies the format.

namespace gradshard::detail {

inline constexpr const char* kManifestName = "gradshard.json";
inline constexpr int kCheckpointVersion = 3;
inline constexpr std::size_t kMaxBlobBytes = 64 << 10;
inline constexpr std::int64_t kMaxManifestBytes = 256 << 20;

struct SavedTable {
  /// Uses the default `block_rows`.
  static SavedTable from_options(const TableOptions& options);

  TableOptions options;
  std::int64_t block_rows = 1;  ///< How many rows one checksum covers.
  std::int64_t step_count = 0;
  std::vector<double> learning_rates = {};    ///< One per worker, or one for all workers.
  bool is_imported = false;                   ///< Only the weights are meaningful.
  std::vector<std::int64_t> key_counts = {};  ///< One per shard; hashed tables only.

  /// The number of 4-byte words in a row of `SlotArrays::rows`.
  std::int64_t get_row_words() const {
    return get_slot_layout(options).row_word_count + (options.hashed ? kKeyRecordWords : 0);
  }
  bool has_accumulators() const { return get_slot_layout(options).has_accumulator; }
  std::int64_t get_row_bytes() const {
    return 4 * (get_row_words() + (has_accumulators() ? 1 : 0));
  }
  std::int64_t get_shard_row_count(int shard_index, int shard_count) const;
  /// The total over all shards. For a hashed table, it counts keys.
  std::int64_t get_row_count() const;
};

struct SavedFile {
  std::int64_t byte_count = 0;
  std::uint64_t checksum = 0;  ///< For a shard's file, of its header and block checksums.
};

struct Manifest {
  /// Throws FileError if `text` is corrupt, and InvalidArgument if its format version is newer.
  static Manifest parse(const Path& directory, std::string_view text);
  static Manifest read(const Path& directory);
  std::string serialize_json() const;

  /// Requires that `files` has one element per shard.
  SavedTable& add_table(const TableOptions& options);

  int get_shard_count() const { return static_cast<int>(files.size()); }
  Path get_path() const { return directory / kManifestName; }
  Path get_shard_path(int shard_index) const;
  Path get_dense_state_path() const { return directory / data_directory / "dense-state.bin"; }
  /// Throws InvalidArgument if no table has this name.
  int get_table_index(std::string_view name) const;
  [[noreturn]] void throw_missing_table(std::string_view name) const;

  Path directory;              ///< Not serialized.
  std::string data_directory;  ///< The name of the subdirectory with the shard files.
  std::int64_t step = 0;
  std::vector<SavedTable> tables = {};
  std::vector<SavedFile> files = {};
  std::vector<std::string> blobs = {};
  SavedFile dense_state = {};  ///< It has a file only if it is not empty.
};

/// Whether a save could have generated `name` for a data directory.
bool is_data_directory_name(std::string_view name);

/// Throws FileError unless `file` has the `expected_bytes` that a manifest lists.
void check_byte_count(const File& file, std::int64_t expected_bytes);

}  // namespace gradshard::detail
