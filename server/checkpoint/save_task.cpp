#include "server/checkpoint/checkpoint_task.h"
#include "server/checkpoint/pending_checkpoint.h"
#include "server/checkpoint/shard_file.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {
namespace {

Manifest add_key_counts(Manifest manifest, ShardEngine& engine) {
  engine.get_capacity().recount_charges();  // It evicts expired keys.
  for (int table_index = 0; SavedTable& saved : manifest.tables) {
    const SlotIndex& index = engine.get_table(table_index++).get_index();
    if (!saved.key_counts.empty())
      saved.key_counts[engine.get_shard_index()] = index.get_key_count();
  }
  return manifest;
}

/// The result without its `file`.
SaveResult count_steps_and_rows(const Manifest& manifest, ShardEngine& engine) {
  SaveResult result;
  for (int table_index = 0; const SavedTable& saved : manifest.tables) {
    result.step_counts.push_back(
        engine.get_table(table_index++).get_optimizer().read_step_count(engine.get_context()));
    result.row_counts.push_back(
        saved.get_shard_row_count(engine.get_shard_index(), manifest.get_shard_count()));
  }
  return result;
}

/// Reports the file that an earlier process has written from the same tables.
class FinishedSaveTask final : public CheckpointTask {
 public:
  FinishedSaveTask(ShardEngine& engine, const Manifest& manifest)
      : result_(count_steps_and_rows(manifest, engine)) {
    result_.file = ShardFile::read_summary(manifest, engine.get_shard_index());
    sync_directory(manifest.directory / manifest.data_directory);
  }

  bool process_chunk() override { return false; }
  std::string get_result() const override { return result_.encode(); }

 private:
  SaveResult result_;
};

class SaveTask final : public CheckpointTask {
 public:
  /// With a `suffix`, it writes a temporary file and renames that.
  SaveTask(ShardEngine& engine, Manifest manifest, std::string_view suffix)
      : context_(engine.get_context()),
        engine_(engine),
        manifest_(add_key_counts(std::move(manifest), engine)),
        file_(ShardFile::create(manifest_, engine.get_shard_index(), suffix)),
        result_(count_steps_and_rows(manifest_, engine)) {
    constexpr std::int64_t kBlocksPerChunk = 32;
    for (int i = 0; i < std::ssize(manifest_.tables); ++i)
      chunks_.append_range(
          split_into_chunks(manifest_, i, engine.get_shard_index(), kBlocksPerChunk));
  }

  bool process_chunk() override try {
    if (next_chunk_index_ == chunks_.size()) {
      finish_file();
      return false;
    }
    const Chunk& chunk = chunks_[next_chunk_index_++];
    file_.write_chunk(chunk, read_to_host(chunk), context_.get_thread_pool());
    return true;
  } catch (const Error&) {
    // A log on the same disk needs the space before a worker can abort the save.
    std::error_code ignored;
    std::filesystem::remove(file_.get_path(), ignored);
    throw;
  }

  std::string get_result() const override { return result_.encode(); }

 private:
  void finish_file() {
    result_.file = file_.finish_writing();
    const Path path = manifest_.get_shard_path(engine_.get_shard_index());
    if (path == file_.get_path()) return;
    std::error_code error;
    std::filesystem::rename(file_.get_path(), path, error);
    if (error) throw_file_error(file_.get_path(), "cannot rename the file: {}", error.message());
    sync_directory(path.parent_path());
  }

  SlotArrays read_to_host(const Chunk& chunk) {
    const ShardTable& table = engine_.get_table(chunk.table_index);
    if (table.is_saved_by_slot()) {
      const auto [rows, accumulators] =
          table.pin_range(chunk.first_slot, chunk.end_slot, AccessMode::read);
      return {context_.make_contiguous(rows, Device::cpu()),
              context_.make_contiguous(accumulators, Device::cpu())};
    }
    if (chunk.first_slot == 0) scan_cursor_ = 0;
    SlotArrays arrays =
        allocate_slot_buffer(context_, manifest_.tables[chunk.table_index], chunk.size());
    table.scan_rows(context_, scan_cursor_, arrays);
    return arrays;
  }

  Context& context_;
  ShardEngine& engine_;
  Manifest manifest_;
  ShardFile file_;
  SaveResult result_;
  std::vector<Chunk> chunks_;
  std::size_t next_chunk_index_ = 0;
  std::int64_t scan_cursor_ = 0;
};

}  // namespace

std::unique_ptr<CheckpointTask> create_save_task(ShardEngine& engine, Manifest manifest) {
  return std::make_unique<SaveTask>(engine, std::move(manifest), "");
}

std::unique_ptr<CheckpointTask> create_idempotent_save_task(ShardEngine& engine,
                                                            Manifest manifest) {
  constexpr const char* kTemporarySuffix = ".partial";
  const Path path = manifest.get_shard_path(engine.get_shard_index());
  std::error_code error;
  if (std::filesystem::exists(path, error))
    return std::make_unique<FinishedSaveTask>(engine, add_key_counts(std::move(manifest), engine));
  if (error) throw_file_error(path, "cannot access the file: {}", error.message());
  if (is_committed_data_directory(manifest.directory, manifest.data_directory))
    throw_file_error(path, "the file is missing from a committed checkpoint");
  std::filesystem::remove(Path(path) += kTemporarySuffix, error);
  return std::make_unique<SaveTask>(engine, std::move(manifest), kTemporarySuffix);
}

void validate_save_request(ShardEngine& engine, const CheckpointRequest& request) {
  const int shard_count = engine.get_placement().get_shard_count();
  if (request.manifest.get_shard_count() != shard_count)
    throw_error("invalid save request: it has {} shard files, expected {}",
                request.manifest.get_shard_count(), shard_count);
  for (int table_index = 0; const SavedTable& saved : request.manifest.tables) {
    const TableOptions& options = engine.get_table(table_index++).get_options();
    check_same_options(options, saved.options);
    const std::int64_t block_rows = SavedTable::from_options(options).block_rows;
    if (saved.block_rows == block_rows) continue;
    throw_error("invalid save request: table '{}' has block_rows={}, expected {}", options.name,
                saved.block_rows, block_rows);
  }
}

}  // namespace gradshard::detail
