#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "core/io/file.h"
#include "input/line_reader.h"
#include "server/cli/import_source.h"

namespace gradshard::detail::cli {

/// Word vectors in the text formats of GloVe, fastText and word2vec, or in word2vec's binary
/// format, plain or compressed. The constructor reads the entire file, to count the rows.
class WordVectorFile final : public ImportSource {
 public:
  explicit WordVectorFile(const Path& path);

  void read_next_rows(const Tensor& out) override;

 private:
  /// Sets the format and the column count. Returns the row count, if the file has a header.
  std::optional<std::int64_t> detect_format();
  void seek_to_first_row();
  std::optional<std::string_view> read_nonblank_line();

  // These return the row's word, which is valid until the next read, or nullopt at the end of the
  // file. If `vector` is empty, the numbers are skipped.
  std::optional<std::string_view> read_row(std::span<float> vector);
  std::optional<std::string_view> read_text_row(std::span<float> vector);
  std::optional<std::string_view> read_binary_row(std::span<float> vector);

  Path path_;
  input::LineReader lines_;
  bool has_header_ = false;
  bool is_binary_ = false;
  std::int64_t next_row_index_ = 0;
};

}  // namespace gradshard::detail::cli
