#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/checkpoint/manifest.h"
#include "server/protocol/partial_load_state.h"

namespace gradshard::detail {

/// The payload of a `save` or `load`.
struct CheckpointRequest {
  // Values of `target_indices`.
  static constexpr int kSkippedTable = -1;
  static constexpr int kNewTable = -2;  ///< With `verify_only`: a table that the load will create.

  /// Throws InvalidArgument or FileError.
  static CheckpointRequest decode(std::string_view payload);
  std::string encode() const;

  bool has_new_tables() const;

  // `saved_index` is an index into `manifest.tables`.
  bool is_selected(std::size_t saved_index) const {
    return target_indices.empty() || target_indices[saved_index] != kSkippedTable;
  }
  TableOptions get_new_table_options(std::size_t saved_index) const;
  LoadExtent get_extent(std::size_t saved_index) const;
  /// Throws unless the saved table can be loaded into a table with the options `target`.
  void check_compatibility(std::size_t saved_index, const TableOptions& target) const;

  Manifest manifest;
  /// For a load: each saved table's index in the cluster. A verification without any checks only
  /// the checksums.
  std::vector<int> target_indices = {};
  bool weights_only = false;
  /// A load that changes nothing, and fails if the real one would: for a corrupt file, a weight
  /// that overflows the table's dtype, or a lack of capacity.
  bool verify_only = false;
  /// A load that has passed its verification, so that only a failure to read can stop it.
  bool is_verified = false;
  bool creates_on_gpu = false;  ///< For the dense tables with `kNewTable`.
};

/// A shard's reply to a `save`.
struct SaveResult {
  static SaveResult decode(std::string_view payload);
  std::string encode() const;

  void add_to_manifest(Manifest& manifest, int shard_index) const;

  SavedFile file;
  // One for each table.
  std::vector<std::int64_t> step_counts = {};
  std::vector<std::int64_t> row_counts = {};
};

}  // namespace gradshard::detail
