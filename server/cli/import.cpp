#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <cstring>
#include <memory>
#include <ranges>
#include <set>

#include "core/base/half.h"
#include "server/checkpoint/pending_checkpoint.h"
#include "server/checkpoint/shard_file.h"
#include "server/cli/commands.h"
#include "server/cli/matrix_file.h"
#include "server/cli/terminal.h"
#include "server/cli/word_vector_file.h"
#include "server/protocol/table_checks.h"

namespace gradshard::detail::cli {
namespace {

struct ImportedTable {
  Path input_path;
  std::unique_ptr<ImportSource> source;
  SavedTable saved;
};

void check_import_options(const ImportOptions& options) {
  const std::size_t table_count = options.tables.size();
  const auto is_per_table = [&](const auto& values) { return values.size() == table_count; };
  if (!is_per_table(options.inputs) || !(options.arrays.empty() || is_per_table(options.arrays)) ||
      !(options.dtypes.empty() || is_per_table(options.dtypes))) {
    throw_error(
        "import requires one --input per --table, and one --array and --dtype per --table or none; "
        "got {} --table, {} --input, {} --array and {} --dtype",
        table_count, options.inputs.size(), options.arrays.size(), options.dtypes.size());
  }
  if (std::set(options.tables.begin(), options.tables.end()).size() != table_count)
    throw_error("--table names must be distinct");
}

std::unique_ptr<ImportSource> open_import_source(const Path& path, const std::string& array_name) {
  File file = File::open(path);
  if (is_matrix_file_prefix(file.read_text(0, std::min(file.size(), kMatrixPrefixBytes))))
    return std::make_unique<MatrixFile>(std::move(file), array_name);
  return std::make_unique<WordVectorFile>(path);
}

DType parse_weight_dtype(const std::string& name) {
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16}) {
    if (to_string(dtype) == name) return dtype;
  }
  throw_error("--dtype must be float32, float16 or bfloat16, not '{}'", name);
}

ImportedTable open_imported_table(const ImportOptions& options, std::size_t table_index) {
  const Path path = options.inputs[table_index];
  auto source = open_import_source(path, options.arrays.empty() ? "" : options.arrays[table_index]);
  const ImportSource::Contents& contents = source->get_contents();
  const TableOptions table{
      .name = options.tables[table_index],
      .rows = contents.keys ? 0 : contents.row_count,
      .dim = contents.column_count,
      .init = Zeros{},
      .dtype = parse_weight_dtype(options.dtypes.empty() ? contents.table_dtype
                                                         : options.dtypes[table_index]),
      .hashed = contents.keys ? std::optional(Hashed{}) : std::nullopt};
  check_table_options(table);
  SavedTable saved = SavedTable::from_options(table);
  saved.is_imported = true;
  if (contents.keys) saved.key_counts = {contents.row_count};
  return {path, std::move(source), std::move(saved)};
}

/// Fills `slots` with the float32 `rows` of `table` that start at `first_row`, and with their keys.
void fill_slots(const ImportedTable& table, std::int64_t first_row, const Tensor& rows,
                const Tensor& slots) {
  const TableOptions& options = table.saved.options;
  const auto& keys = table.source->get_contents().keys;
  const std::int64_t slot_words = slots.size(1);
  const auto* weight = rows.data<float>();
  std::memset(slots.mutable_raw(), 0, slots.bytes());
  for (std::int64_t i = 0; i < rows.size(0); ++i) {
    float* slot = slots.mutable_data<float>() + i * slot_words;
    for (std::int64_t column = 0; column < options.dim; ++column, ++weight) {
      write_weight(slot, options.dtype, column, *weight);
      if (std::isfinite(read_weight(slot, options.dtype, column))) continue;
      if (!std::isfinite(*weight) && table.source->get_contents().is_export) continue;
      throw_file_error(table.input_path, "row {}, column {} is {}, which is not a finite {}",
                       first_row + i, column, *weight, to_string(options.dtype));
    }
    if (!keys) continue;
    const KeyRecord record{.key = (*keys)[first_row + i]};
    std::memcpy(slot + slot_words - kKeyRecordWords, &record, sizeof record);
  }
}

SavedFile write_imported_rows(const Manifest& manifest, const std::vector<ImportedTable>& tables) {
  std::int64_t total_bytes = 0;
  for (const SavedTable& table : manifest.tables)
    total_bytes += table.get_row_count() * table.get_row_bytes();
  ProgressBar progress("Importing", total_bytes);
  ShardFile file = ShardFile::create(manifest, 0);
  Workspace workspace;
  Context& context = workspace.context();
  for (int table_index = 0; table_index < std::ssize(tables); ++table_index) {
    const ImportedTable& table = tables[table_index];
    for (const Chunk& chunk : split_into_chunks(manifest, table_index, 0)) {
      const Tensor rows = context.allocate_tensor({chunk.size(), table.saved.options.dim},
                                                  DType::float32, Device::cpu());
      const SlotArrays arrays = allocate_slot_buffer(context, table.saved, chunk.size());
      table.source->read_next_rows(rows);
      fill_slots(table, chunk.first_slot, rows, arrays.rows);
      file.write_chunk(chunk, arrays, context.get_thread_pool());
      progress.add_bytes(arrays.rows.bytes());
    }
  }
  return file.finish_writing();
}

void write_word_list(const Path& directory, const ImportedTable& table) {
  const std::optional<std::string>& words = table.source->get_contents().words;
  if (!words) return;
  const std::string& name = table.saved.options.name;
  const Path path =
      directory /
      (boost::replace_all_copy(boost::replace_all_copy(name, "%", "%25"), "/", "%2F") + ".words");
  if (std::filesystem::exists(path)) {  // An interrupted import leaves the same words.
    const File existing = File::open(path);
    if (existing.size() != std::ssize(*words) || existing.read_text(0, existing.size()) != *words)
      throw_file_error(path, "cannot write the words of table '{}': the file exists", name);
  }
  replace_file(path, [&](const File& file) { file.write_text(0, *words); });
  fmt::print("Words       {}\n", escape_control_characters(path.string()));
}

}  // namespace

void import_tables(const Path& directory, const ImportOptions& options) {
  check_import_options(options);
  if (is_checkpoint(directory))
    throw_file_error(directory, "cannot import: the directory already contains a checkpoint");
  std::vector<ImportedTable> tables;
  tables.reserve(options.tables.size());
  for (std::size_t i = 0; i < options.tables.size(); ++i)
    tables.push_back(open_imported_table(options, i));

  PendingCheckpoint pending_checkpoint(directory, std::nullopt);
  Manifest manifest = pending_checkpoint.make_empty_manifest();
  manifest.tables.append_range(tables | std::views::transform(&ImportedTable::saved));
  manifest.files.resize(1);
  manifest.files.front() = write_imported_rows(manifest, tables);
  for (const ImportedTable& table : tables) write_word_list(directory, table);
  pending_checkpoint.commit(manifest);
  inspect_checkpoint(directory);
}

}  // namespace gradshard::detail::cli
