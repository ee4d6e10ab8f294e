#include "server/checkpoint/shard_file.h"

#include <algorithm>
#include <atomic>

#include "core/io/checksum.h"
#include "server/checkpoint/dense_state.h"

namespace gradshard::detail {
namespace {

constexpr std::int64_t kChecksumBytes = sizeof(std::uint64_t);

std::int64_t get_block_count(std::int64_t row_count, const SavedTable& table) {
  return (row_count + table.block_rows - 1) / table.block_rows;
}

/// Must run before the manifest's sizes are multiplied or used for an allocation.
void check_file_size(const File& file, const Manifest& manifest, int shard_index) {
  const std::int64_t expected_bytes = manifest.files[shard_index].byte_count;
  check_byte_count(file, expected_bytes);
  __int128 required_bytes = 0;
  for (const SavedTable& table : manifest.tables) {
    const __int128 row_count = table.get_shard_row_count(shard_index, manifest.get_shard_count());
    required_bytes += row_count * table.get_row_bytes();
  }
  if (required_bytes > expected_bytes)
    throw_file_error(manifest.get_path(), "the tables are too large for the {} bytes of {}",
                     expected_bytes, file.get_path().string());
}

}  // namespace

std::vector<Chunk> split_into_chunks(const Manifest& manifest, int table_index, int shard_index,
                                     std::int64_t blocks_per_chunk) {
  const std::int64_t row_count =
      manifest.tables[table_index].get_shard_row_count(shard_index, manifest.get_shard_count());
  const std::int64_t rows_per_chunk = blocks_per_chunk * manifest.tables[table_index].block_rows;
  std::vector<Chunk> chunks;
  for (std::int64_t first_row = 0; first_row < row_count; first_row += rows_per_chunk)
    chunks.push_back(
        {table_index, shard_index, first_row, std::min(first_row + rows_per_chunk, row_count)});
  return chunks;
}

SlotArrays allocate_slot_buffer(Context& context, const SavedTable& table,
                                std::int64_t slot_count) {
  return {
      context.allocate_tensor({slot_count, table.get_row_words()}, DType::float32, Device::cpu()),
      context.allocate_tensor({table.has_accumulators() ? slot_count : 0}, DType::float32,
                              Device::cpu())};
}

ShardFile::ShardFile(std::shared_ptr<const File> file, const Manifest& manifest, int shard_index)
    : file_(std::move(file)), shard_index_(shard_index) {
  SafetensorsHeader header{.arrays = {{"checksums", DType::int64, {}}}};
  for (const SavedTable& table : manifest.tables) {
    const std::int64_t row_count =
        table.get_shard_row_count(shard_index, manifest.get_shard_count());
    const std::size_t table_index = extents_.size();
    const std::int64_t dim = table.options.dim;
    const bool is_float32_array = table.options.dtype == DType::float32 && !table.options.hashed;
    header.arrays.push_back({fmt::format("{}.rows", table_index),
                             is_float32_array ? DType::float32 : DType::byte,
                             is_float32_array ? Shape{row_count, table.get_row_words() / dim, dim}
                                              : Shape{row_count, 4 * table.get_row_words()}});
    header.arrays.push_back({fmt::format("{}.accumulators", table_index),
                             DType::float32,
                             {table.has_accumulators() ? row_count : 0}});
    extents_.push_back({.table = table, .first_checksum_index = block_count_});
    block_count_ += get_block_count(row_count, table);
  }
  header.arrays.front().shape = {block_count_};
  header_ = header.assign_offsets_and_serialize();

  // An existing file's header may have a different length, which shifts every array equally.
  if (const std::int64_t file_bytes = file_->size(); file_bytes > 0) {
    const std::int64_t offset_shift =
        file_bytes - (header.arrays.back().offset + header.arrays.back().get_byte_count());
    const std::int64_t header_bytes = std::ssize(header_) + offset_shift;
    if (header_bytes < 0 || header_bytes > 4 * std::ssize(header_))
      throw_file_error(file_->get_path(), "the file size {} does not match the manifest's tables",
                       file_bytes);
    header_ = file_->read_text(0, header_bytes);
    for (StoredArray& array : header.arrays) array.offset += offset_shift;
  }
  checksums_offset_ = header.arrays.front().offset;
  for (std::size_t table_index = 0; table_index < extents_.size(); ++table_index) {
    extents_[table_index].rows_offset = header.arrays[1 + 2 * table_index].offset;
    extents_[table_index].accumulators_offset = header.arrays[2 + 2 * table_index].offset;
  }
  checksums_.resize(block_count_);
}

ShardFile ShardFile::open(const Manifest& manifest, int shard_index, OpenFiles* open_files) {
  constexpr std::size_t kMaxOpenFileCount = 128;  // A process may have only 1,024 descriptors.
  const Path path = manifest.get_shard_path(shard_index);
  auto file = open_files != nullptr && open_files->contains(path)
                  ? open_files->at(path)
                  : std::make_shared<const File>(File::open(path));
  if (open_files != nullptr && open_files->size() < kMaxOpenFileCount)
    open_files->emplace(path, file);
  check_file_size(*file, manifest, shard_index);
  ShardFile shard_file(std::move(file), manifest, shard_index);
  shard_file.read_checksums();
  if (shard_file.get_file_summary().checksum != manifest.files[shard_index].checksum)
    throw_file_error(shard_file.file_->get_path(),
                     "corrupt file, or one from another save: header checksum mismatch");
  return shard_file;
}

ShardFile ShardFile::create(const Manifest& manifest, int shard_index, std::string_view suffix) {
  return {
      std::make_shared<const File>(File::create(manifest.get_shard_path(shard_index) += suffix)),
      manifest, shard_index};
}

SavedFile ShardFile::read_summary(const Manifest& manifest, int shard_index) {
  ShardFile shard_file(
      std::make_shared<const File>(File::open(manifest.get_shard_path(shard_index))), manifest,
      shard_index);
  shard_file.read_checksums();
  return shard_file.get_file_summary();
}

void ShardFile::read_checksums() {
  file_->read(checksums_offset_, checksums_.data(), block_count_ * kChecksumBytes);
}

std::uint64_t ShardFile::Block::get_checksum() const {
  const auto& [rows, accumulators] = arrays;
  return compute_checksum(accumulators.raw(), accumulators.bytes(),
                          compute_checksum(rows.raw(), rows.bytes()));
}

ShardFile::Block ShardFile::get_block(const Chunk& chunk, const SlotArrays& arrays,
                                      std::int64_t block_index) const {
  const TableExtent& extent = extents_[chunk.table_index];
  const SavedTable& table = extent.table;
  const std::int64_t first_row = block_index * table.block_rows;
  const std::int64_t slot = chunk.first_slot + first_row;
  return {extent.first_checksum_index + slot / table.block_rows,
          extent.rows_offset + 4 * slot * table.get_row_words(),
          arrays.slice(first_row, std::min(first_row + table.block_rows, chunk.size()))};
}

// Threads read the blocks in ascending order, because kernel readahead needs sequential access.
void ShardFile::read_chunk(const Chunk& chunk, const SlotArrays& destination,
                           const cpu::ThreadPool& threads) const {
  const TableExtent& extent = extents_[chunk.table_index];
  file_->read(extent.accumulators_offset + 4 * chunk.first_slot,
              destination.accumulators.mutable_raw(), destination.accumulators.bytes());
  std::atomic<std::int64_t> next_block_index = 0;
  threads.for_each(
      get_block_count(chunk.size(), extent.table), destination.rows.bytes(), [&](std::int64_t) {
        const Block block = get_block(chunk, destination, next_block_index++);
        file_->read(block.rows_offset, block.arrays.rows.mutable_raw(), block.arrays.rows.bytes());
        if (block.get_checksum() == checksums_[block.checksum_index]) return;
        throw_file_error(file_->get_path(),
                         "corrupt file: checksum mismatch in table '{}', in the block at byte {}",
                         extent.table.options.name, block.rows_offset);
      });
}

void ShardFile::write_chunk(const Chunk& chunk, const SlotArrays& source,
                            const cpu::ThreadPool& threads) {
  constexpr std::int64_t kMaxUnflushedBytes = 512 << 20;
  const TableExtent& extent = extents_[chunk.table_index];
  file_->write(extent.accumulators_offset + 4 * chunk.first_slot, source.accumulators.raw(),
               source.accumulators.bytes());
  threads.for_each(get_block_count(chunk.size(), extent.table), source.rows.bytes(),
                   [&](std::int64_t block_index) {
                     const Block block = get_block(chunk, source, block_index);
                     checksums_[block.checksum_index] = block.get_checksum();
                   });
  // Use a single write, because a file that was written out of order is slower to read.
  const std::int64_t offset = get_block(chunk, source, 0).rows_offset;
  file_->write(offset, source.rows.raw(), source.rows.bytes());
  file_->start_writeback(offset, source.rows.bytes(), offset - kMaxUnflushedBytes);
}

SavedFile ShardFile::finish_writing() const {
  file_->write_text(0, header_);
  file_->write(checksums_offset_, checksums_.data(), block_count_ * kChecksumBytes);
  file_->sync();
  return get_file_summary();
}

SavedFile ShardFile::get_file_summary() const {
  return {file_->size(), compute_checksum(checksums_.data(), block_count_ * kChecksumBytes,
                                          compute_checksum(header_.data(), header_.size()))};
}

void check_data_files(const Manifest& manifest) {
  for (int shard_index = 0; shard_index < manifest.get_shard_count(); ++shard_index)
    ShardFile::open(manifest, shard_index);
  check_dense_state_file(manifest);
}

}  // namespace gradshard::detail
