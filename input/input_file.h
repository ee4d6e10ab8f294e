#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace input {

/// Sequential reader of a file or a pipe. It decompresses gzip, bzip2, xz and zstd, and extracts a
/// zip or tar archive of one file. Every failure throws an error with the path and the cause.
class InputFile {
 public:
  explicit InputFile(std::string path);
  InputFile(InputFile&& other) noexcept;
  InputFile& operator=(InputFile&& other) noexcept;
  ~InputFile();

  const std::string& get_path() const { return path_; }

  /// Returns the next bytes without consuming them: at least `min_bytes`, unless the file ends
  /// earlier. They are followed by a NUL, and are valid until the next call.
  std::string_view peek_bytes(std::size_t min_bytes);
  /// `byte_count` must not exceed the size that `peek_bytes` returned.
  void consume_bytes(std::size_t byte_count) { offset_ += byte_count; }

 private:
  class Decoder;

  std::string path_;
  std::unique_ptr<Decoder> decoder_;
  std::string buffer_;
  std::size_t offset_ = 0;  ///< Of the first unconsumed byte in `buffer_`.
};

}  // namespace input
