#pragma once

#include <gradshard/tensor.h>
#include <gradshard/workspace.h>

#include <cstdint>

namespace gradshard {

class CooTensor;

/// Some rows of a `height` x `dim` matrix: `values[i]` belongs to row `rows[i]`. Rows may be in any
/// order, and duplicates are summed.
class SelectedRows {
 public:
  /// `rows` is an int32 or int64 vector and `values` a matrix on the same device; neither is
  /// copied. Shapes are checked here, and the rows by each operation that reads them.
  SelectedRows(Tensor rows, Tensor values, std::int64_t height);

  const Tensor& rows() const { return rows_; }
  const Tensor& values() const { return values_; }
  std::int64_t height() const { return height_; }
  std::int64_t dim() const { return values_.size(1); }
  std::int64_t size() const { return rows_.numel(); }
  Device device() const { return values_.device(); }

  /// Sorts the rows and sums duplicates, in new memory. The result is bitwise reproducible. Float16
  /// and bfloat16 are summed in float32.
  SelectedRows merge(const RunOptions& options = {}) const;

  /// The same entries with one sparse and one dense dimension, sharing this memory.
  CooTensor to_coo() const;

  SelectedRows to(Device device, Stream stream = nullptr) const;

 private:
  Tensor rows_;
  Tensor values_;
  std::int64_t height_;
};

}  // namespace gradshard
