#pragma once

#include <gradshard/table_options.h>
#include <gradshard/tensor.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "core/io/safetensors.h"
#include "server/cli/import_source.h"

// Matrices in .npy and safetensors files.

namespace gradshard::detail::cli {

/// Returns the header of a safetensors file with the float32 array "weight" and, for a hashed
/// table, the int64 array "keys" before it.
SafetensorsHeader make_export_header(const TableOptions& table, std::int64_t row_count);
/// Returns the file header for a dense table. The extension of `path` selects the format.
std::string make_matrix_header(const Path& path, const TableOptions& table);

inline constexpr std::int64_t kMatrixPrefixBytes = 9;
/// Whether a file that starts with `prefix` is a .npy or safetensors file.
bool is_matrix_file_prefix(std::string_view prefix);

/// A matrix of any float type, read as float32.
class MatrixFile final : public ImportSource {
 public:
  /// `array_name` selects an array of a safetensors file. It may be empty if there is only one,
  /// or if `export` wrote the file.
  MatrixFile(File file, const std::string& array_name);

  void read_next_rows(const Tensor& out) override;

 private:
  std::int64_t get_row_count() const { return array_.shape[0]; }
  std::int64_t get_column_count() const { return array_.shape[1]; }

  void read_npy_header();
  void read_safetensors_header(const std::string& array_name);
  void read_keys(const StoredArray& keys);
  int get_element_bytes() const;
  void read_elements(std::int64_t first, std::int64_t count, float* destination,
                     std::int64_t stride) const;

  File file_;
  ArrayDescriptor array_;
  bool is_column_major_ = false;
  std::int64_t next_row_index_ = 0;
};

}  // namespace gradshard::detail::cli
