#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/io/safetensors.h"
#include "core/kernels/cpu/thread_pool.h"
#include "server/checkpoint/manifest.h"
#include "server/storage/shard_table.h"

namespace gradshard::detail {

/// A block-aligned range of slots of one table on one shard.
struct Chunk {
  int table_index = 0;
  int shard_index = 0;
  std::int64_t first_slot = 0;
  std::int64_t end_slot = 0;

  std::int64_t size() const { return end_slot - first_slot; }
};

/// Returns chunks that cover the table's slots on the shard. The last one may be shorter.
std::vector<Chunk> split_into_chunks(const Manifest& manifest, int table_index, int shard_index,
                                     std::int64_t blocks_per_chunk = 16);

/// Allocates host memory.
SlotArrays allocate_slot_buffer(Context& context, const SavedTable& table, std::int64_t slot_count);

/// Files that stay readable even if they are removed.
using OpenFiles = std::map<Path, std::shared_ptr<const File>>;

/// Reads or writes one shard's checkpoint file in chunks. All arrays must be in host memory.
class ShardFile {
 public:
  /// Validates the file size and the header. `read_chunk` validates the blocks. The file is taken
  /// from `open_files`, or else added to them up to a limit.
  static ShardFile open(const Manifest& manifest, int shard_index, OpenFiles* open_files = nullptr);
  /// `suffix` is appended to the file's name.
  static ShardFile create(const Manifest& manifest, int shard_index, std::string_view suffix = "");
  /// Returns what `finish_writing` returned for an existing file. The manifest's tables are
  /// trusted.
  static SavedFile read_summary(const Manifest& manifest, int shard_index);

  const Path& get_path() const { return file_->get_path(); }
  int get_shard_index() const { return shard_index_; }

  void read_chunk(const Chunk& chunk, const SlotArrays& destination,
                  const cpu::ThreadPool& threads) const;
  void write_chunk(const Chunk& chunk, const SlotArrays& source, const cpu::ThreadPool& threads);
  /// Writes the header and the checksums, and syncs the file. Call it after the last chunk.
  SavedFile finish_writing() const;

 private:
  /// A table's byte offsets in the file.
  struct TableExtent {
    SavedTable table;
    std::int64_t rows_offset = 0;
    std::int64_t accumulators_offset = 0;
    std::int64_t first_checksum_index = 0;
  };

  struct Block {
    std::int64_t checksum_index = 0;
    std::int64_t rows_offset = 0;
    SlotArrays arrays;

    std::uint64_t get_checksum() const;
  };

  ShardFile(std::shared_ptr<const File> file, const Manifest& manifest, int shard_index);

  Block get_block(const Chunk& chunk, const SlotArrays& arrays, std::int64_t block_index) const;
  void read_checksums();
  SavedFile get_file_summary() const;

  std::shared_ptr<const File> file_;
  int shard_index_;
  std::string header_;
  std::vector<TableExtent> extents_;
  std::int64_t checksums_offset_ = 0;
  std::int64_t block_count_ = 0;
  std::vector<std::uint64_t> checksums_;
};

/// Throws unless every shard's file, and that of the dense state, can be opened.
void check_data_files(const Manifest& manifest);

}  // namespace gradshard::detail
