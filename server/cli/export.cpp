#include <sys/resource.h>

#include <algorithm>
#include <boost/sort/pdqsort/pdqsort.hpp>

#include "server/checkpoint/shard_file.h"
#include "server/cli/commands.h"
#include "server/cli/matrix_file.h"
#include "server/cli/scattered_row_writer.h"
#include "server/cli/terminal.h"

namespace gradshard::detail::cli {
namespace {

std::vector<ShardFile> open_shard_files(const Manifest& manifest) {
  rlimit file_limit{};
  getrlimit(RLIMIT_NOFILE, &file_limit);
  file_limit.rlim_cur = file_limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &file_limit);
  std::vector<ShardFile> files;
  files.reserve(manifest.get_shard_count());
  for (int shard_index = 0; shard_index < manifest.get_shard_count(); ++shard_index)
    files.push_back(ShardFile::open(manifest, shard_index));
  return files;
}

void read_float32_row(const SavedTable& saved, const Tensor& rows, std::int64_t row_index,
                      float* destination) {
  const float* row = rows.data<float>() + row_index * saved.get_row_words();
  for (std::int64_t column = 0; column < saved.options.dim; ++column)
    destination[column] = read_weight(row, saved.options.dtype, column);
}

/// Sorts `keys`, and returns the new index of each original element.
std::vector<std::int64_t> sort_keys(std::vector<std::int64_t>& keys) {
  std::vector<std::pair<std::int64_t, std::int64_t>> order(keys.size());
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) order[i] = {keys[i], i};
  boost::sort::pdqsort_branchless(order.begin(), order.end(),
                                  [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<std::int64_t> sorted_indices(keys.size());
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
    keys[i] = order[i].first;
    sorted_indices[order[i].second] = i;
  }
  return sorted_indices;
}

// The keys are sorted, so that the output does not depend on the shard count.
void export_hashed_table(const Manifest& manifest, int table_index, const Path& output_path) {
  if (output_path.extension() != ".safetensors")
    throw_error(
        "--output {} must end in .safetensors, because a hashed table also exports its keys",
        output_path.string());
  const SavedTable& saved = manifest.tables[table_index];
  const std::vector<ShardFile> files = open_shard_files(manifest);
  Workspace workspace;
  ProgressBar progress("Exporting", 2 * saved.get_row_count() * saved.get_row_bytes());
  Context& context = workspace.context();
  const auto for_each_row = [&](const auto& visit) {
    for (const ShardFile& file : files) {
      for (const Chunk& chunk : split_into_chunks(manifest, table_index, file.get_shard_index())) {
        const SlotArrays arrays = allocate_slot_buffer(context, saved, chunk.size());
        file.read_chunk(chunk, arrays, context.get_thread_pool());
        for (std::int64_t i = 0; i < chunk.size(); ++i) {
          if (const auto record = get_key_record(arrays.rows, i); record.admission_count == 0)
            visit(record.key, arrays.rows, i);
        }
        progress.add_bytes(chunk.size() * saved.get_row_bytes());
      }
    }
  };
  std::vector<std::int64_t> keys;
  for_each_row([&](std::int64_t key, const Tensor&, std::int64_t) { keys.push_back(key); });
  const std::vector<std::int64_t> sorted_indices = sort_keys(keys);

  const std::int64_t dim = saved.options.dim;
  SafetensorsHeader header = make_export_header(saved.options, std::ssize(keys));
  replace_file(output_path, [&](const File& file) {
    file.write_text(0, header.assign_offsets_and_serialize());
    file.write(header.arrays[0].offset, keys.data(), header.arrays[0].get_byte_count());
    ScatteredRowWriter weights(file, header.arrays[1].offset, std::ssize(keys), dim);
    auto sorted_index = sorted_indices.begin();
    for_each_row([&](std::int64_t /*key*/, const Tensor& rows, std::int64_t row_index) {
      read_float32_row(saved, rows, row_index, weights.add_row(*sorted_index++));
    });
    weights.finish_writing();
  });
  fmt::print("Wrote {} keys with {} weights each to {}\n", keys.size(), dim,
             escape_control_characters(output_path.string()));
}

}  // namespace

// A slot range of all shards holds consecutive rows, so the output is written sequentially.
void export_table(const Path& directory, const std::string& table_name, const Path& output_path) {
  const Manifest manifest = open_checkpoint(directory);
  const int table_index = manifest.get_table_index(table_name);
  const SavedTable& saved = manifest.tables[table_index];
  if (saved.options.hashed) return export_hashed_table(manifest, table_index, output_path);
  const std::int64_t row_count = saved.options.rows;
  const std::int64_t dim = saved.options.dim;
  const std::vector<ShardFile> files = open_shard_files(manifest);
  const std::string header = make_matrix_header(output_path, saved.options);

  const int shard_count = manifest.get_shard_count();
  const Placement placement(shard_count);
  const std::int64_t slots_per_chunk = std::max(1, 16 / shard_count) * saved.block_rows;
  Workspace workspace;
  Context& context = workspace.context();
  replace_file(output_path, [&](const File& file) {
    ProgressBar progress("Exporting", 4 * row_count * dim);
    file.write_text(0, header);
    for (std::int64_t slot = 0; slot * shard_count < row_count; slot += slots_per_chunk) {
      const std::int64_t first_row = slot * shard_count;
      const Tensor rows = context.allocate_tensor(
          {std::min(slots_per_chunk * shard_count, row_count - first_row), dim}, DType::float32,
          Device::cpu());
      for (int shard_index = 0; shard_index < shard_count; ++shard_index) {
        const Chunk chunk{
            table_index, shard_index, slot,
            std::min(slot + slots_per_chunk, saved.get_shard_row_count(shard_index, shard_count))};
        const SlotArrays arrays = allocate_slot_buffer(context, saved, chunk.size());
        files[shard_index].read_chunk(chunk, arrays, context.get_thread_pool());
        auto* destination = rows.mutable_data<float>();
        for (std::int64_t i = 0; i < chunk.size(); ++i) {
          const std::int64_t row_index = placement.get_row_id(shard_index, slot + i) - first_row;
          read_float32_row(saved, arrays.rows, i, destination + row_index * dim);
        }
      }
      const std::int64_t offset = std::ssize(header) + 4 * first_row * dim;
      file.write(offset, rows.raw(), rows.bytes());
      file.start_writeback(offset, rows.bytes(), 0);
      progress.add_bytes(rows.bytes());
    }
  });
  fmt::print("Wrote {} x {} weights to {}\n", row_count, dim,
             escape_control_characters(output_path.string()));
}

}  // namespace gradshard::detail::cli
