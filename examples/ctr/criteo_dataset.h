#pragma once

#include <cstdint>
#include <string>

#include "click_dataset.h"
#include "column_layout.h"
#include "csv_reader.h"

namespace ctr {

/// A file in Criteo's format: a label, 13 integers and 26 hexadecimal categories per line.
class CriteoDataset : public ClickDataset {
 public:
  /// Validates the entire file. Throws if a line is invalid or there are no rows.
  explicit CriteoDataset(const std::string& path);

  std::int64_t get_row_count() const override { return row_count_; }
  std::int64_t get_click_count() const { return click_count_; }
  std::string describe_rows() const override;
  Impression read_impression(std::int64_t row_index) override;

 private:
  void rewind();
  Impression parse_impression();

  CsvReader reader_;
  bool has_header_ = false;
  ColumnLayout layout_ = get_default_layout();
  /// Of every row, including the empty fields after trailing delimiters.
  std::size_t field_count_ = 0;
  std::uint32_t crc_ = 0;
  std::int64_t row_count_ = 0;
  std::int64_t click_count_ = 0;
  std::int64_t next_row_index_ = 0;
};

/// Writes tab-separated fields without a header, like Criteo's files. Throws if `path` exists.
void write_criteo_dataset(ClickDataset& dataset, const std::string& path);

}  // namespace ctr
