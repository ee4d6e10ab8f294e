#include "server/checkpoint/dense_state.h"

#include <algorithm>

#include "core/io/checksum.h"

namespace gradshard::detail {
namespace {

constexpr std::int64_t kDenseStateChunkBytes = 1 << 20;

}  // namespace

void check_dense_state_file(const Manifest& manifest) {
  const std::int64_t expected_bytes = manifest.dense_state.byte_count;
  if (expected_bytes > 0)
    check_byte_count(File::open(manifest.get_dense_state_path()), expected_bytes);
}

std::string read_dense_state_chunk(const Manifest& manifest, int chunk_index) {
  const File file = File::open(manifest.get_dense_state_path());
  const std::int64_t offset = chunk_index * kDenseStateChunkBytes;
  if (!is_index_in_range(offset, file.size()))
    throw_file_error(file.get_path(), "cannot read from offset {}: the file has {} bytes", offset,
                     file.size());
  return file.read_text(offset, std::min(kDenseStateChunkBytes, file.size() - offset));
}

void verify_dense_state(const Manifest& manifest, FunctionRef<std::string(int)> read_chunk) {
  const SavedFile& expected = manifest.dense_state;
  if (expected.byte_count == 0) return;
  const std::uint64_t checksum = compute_chunked_checksum([&](ChecksumSink add_bytes) {
    for (int i = 0; i * kDenseStateChunkBytes < expected.byte_count; ++i) {
      const std::string chunk = read_chunk(i);
      add_bytes(chunk.data(), chunk.size());
    }
  });
  if (checksum != expected.checksum)
    throw_file_error(manifest.get_dense_state_path(), "corrupt file: checksum mismatch");
}

}  // namespace gradshard::detail
