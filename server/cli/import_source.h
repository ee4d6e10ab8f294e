#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace gradshard::detail::cli {

/// The key in an exported safetensors file's metadata whose value is the table's dtype.
inline constexpr const char* kTableDtypeKey = "gradshard_table_dtype";

/// A file with the weights of one table.
class ImportSource {
 public:
  struct Contents {
    std::int64_t row_count = 0;
    std::int64_t column_count = 0;
    /// The name of the dtype of the table that was exported.
    std::string table_dtype = "float32";
    /// Whether its metadata shows that `export` wrote it. Its values then need not be finite.
    bool is_export = false;
    /// For a hashed table, one distinct key per row.
    std::optional<std::vector<std::int64_t>> keys = {};
    /// For word vectors, one line per row.
    std::optional<std::string> words = {};
  };

  ImportSource() = default;
  ImportSource(const ImportSource&) = delete;
  ImportSource& operator=(const ImportSource&) = delete;
  virtual ~ImportSource() = default;

  const Contents& get_contents() const { return contents; }
  /// Fills `out`, a contiguous float32 matrix, with the next rows.
  virtual void read_next_rows(const Tensor& out) = 0;

 protected:
  Contents contents;
};

}  // namespace gradshard::detail::cli
