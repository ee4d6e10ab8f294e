#include "server/durability/data_directory.h"

#include <algorithm>

#include "comm/log.h"
#include "core/io/random.h"
#include "server/durability/log_reserve.h"
#include "server/durability/log_version_1.h"

namespace gradshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kSnapshotPrefix = "snapshot-";
constexpr std::string_view kTemporaryLogPrefix = "log.partial-";
constexpr std::string_view kLockName = "service.lock";

bool is_snapshot_name(std::string_view name) {
  return name.starts_with(kSnapshotPrefix) &&
         is_data_directory_name("data-" + std::string(name.substr(kSnapshotPrefix.size())));
}

File lock_data_directory(const Path& directory) {
  if (directory.empty()) throw_error("the path of a data directory must not be empty");
  create_private_directory(directory);
  return File::lock(directory / kLockName, "another server");
}

/// A directory that also has other files, such as /tmp, keeps its mode. So does a volume that
/// belongs to another user. The shard's own entries are private in either case.
void restrict_permissions(const Path& directory) {
  constexpr fs::perms kSharedBits = fs::perms::group_all | fs::perms::others_all;
  bool has_other_files = false;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    const std::string name = entry.path().filename();
    if (name == "log" || name == kLockName || is_snapshot_name(name)) {
      fs::permissions(entry.path(), kSharedBits, fs::perm_options::remove, error);
      if (error)
        log_warning(
            fmt::format("{}: cannot make it private: {}", entry.path().string(), error.message()));
    } else if (name != "checkpoints" && name != "lost+found" &&
               !name.starts_with(kTemporaryLogPrefix)) {
      has_other_files = true;
    }
  }
  if (has_other_files ||
      (fs::status(directory).permissions() & fs::perms::sticky_bit) != fs::perms::none)
    return;
  fs::permissions(directory, kSharedBits, fs::perm_options::remove, error);
}

/// The rows of a snapshot of the tables as they are, or as they would be after `load`.
std::int64_t estimate_snapshot_bytes(ShardEngine& engine, const CheckpointRequest& load = {}) {
  const int shard_count = engine.get_placement().get_shard_count();
  std::vector<const SavedTable*> loaded_tables(engine.get_table_count());
  double bytes = 0;  // The counts of a client's manifest could overflow an integer.
  for (std::size_t i = 0; i < load.target_indices.size(); ++i) {
    const SavedTable& saved = load.manifest.tables[i];
    if (load.target_indices[i] >= 0) loaded_tables[load.target_indices[i]] = &saved;
    if (load.target_indices[i] == CheckpointRequest::kNewTable)
      bytes += static_cast<double>(saved.get_row_count()) *
               static_cast<double>(saved.get_row_bytes()) / shard_count;
  }
  for (int i = 0; i < engine.get_table_count(); ++i) {
    const SavedTable table = SavedTable::from_options(engine.get_table(i).get_options());
    std::int64_t row_count = 0;
    if (!table.options.hashed) {
      row_count = table.get_shard_row_count(engine.get_shard_index(), shard_count);
    } else if (loaded_tables[i] != nullptr) {
      row_count = loaded_tables[i]->get_row_count() / shard_count;
    } else {
      row_count = engine.get_table(i).get_index().get_key_count();
    }
    bytes += static_cast<double>(row_count) * static_cast<double>(table.get_row_bytes());
  }
  return static_cast<std::int64_t>(std::min(bytes, 0x1p62));
}

void append_bytes(WriteAheadLog::AppendRecord append, int worker_index, std::string_view bytes) {
  const Tensor part(std::as_bytes(std::span(bytes)));
  append(worker_index, {&part, 1});
}

}  // namespace

DataDirectory::DataDirectory(const Path& directory)
    : directory_(directory), lock_(lock_data_directory(directory)) {
  restrict_permissions(directory_);
  if (fs::exists(fs::symlink_status(get_log_path()))) {
    log_.emplace(get_log_path());
    sync_directory(directory_);  // A killed process may have renamed the log without a sync.
    record_log_creation();
    return;
  }
  for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
    if (is_snapshot_name(entry.path().filename().native()))
      throw_file_error(get_log_path(), "it is missing, although {} exists", entry.path().string());
  }
  if (lock_.size() > 0)
    throw_file_error(get_log_path(),
                     "it is missing, although a shard has served from {}; restore the "
                     "directory, or remove it and load a checkpoint",
                     directory_.string());
}

// Before the first snapshot, nothing else would show that a log has been removed.
void DataDirectory::record_log_creation() const {
  if (lock_.size() > 0) return;
  lock_.truncate(1);
  lock_.sync();
}

void DataDirectory::replay_log(FunctionRef<void(const LogMetadata&)> restore,
                               WriteAheadLog::VisitRecord replay) try {
  const bool is_version_1 = log_->get_version() == 1;
  bool has_metadata = false;
  log_->replay_records([&](int worker_index, std::string_view record) {
    if (std::exchange(has_metadata, true))
      return replay(worker_index, is_version_1 ? upgrade_version_1_request(record) : record);
    const LogMetadata metadata =
        is_version_1 ? decode_version_1_metadata(record) : parse_json<LogMetadata>(record);
    if (!metadata.required_features.empty())
      throw_error("it requires the feature {:?} of a later release", metadata.required_features[0]);
    restore(metadata);
  });
  if (!has_metadata) throw_error("it has no records");
} catch (const InvalidArgument& error) {
  throw_file_error(get_log_path(), "cannot recover from it: {}", error.what());
}

void DataDirectory::recover_log(FunctionRef<void(const LogMetadata&)> restore,
                                WriteAheadLog::VisitRecord replay) {
  LogMetadata metadata;
  replay_log([&](const LogMetadata& stored) { restore(metadata = stored); }, replay);
  const std::uint32_t version = log_->get_version();
  snapshot_name_ = metadata.snapshot;
  if (version == kLogVersion) return remove_orphaned_files();
  rotate_log(metadata, [&](WriteAheadLog::AppendRecord append) {
    replay_log([](const LogMetadata&) {},
               [&](int worker_index, std::string_view request) {
                 append_bytes(append, worker_index, request);
               });
  });
  log_info(fmt::format("{}: migrated from format version {} to {}", get_log_path().string(),
                       version, kLogVersion));
}

Manifest DataDirectory::read_snapshot(const std::string& name) const {
  if (!is_snapshot_name(name)) throw_error("{:?} is not the name of a snapshot", name);
  return Manifest::read(directory_ / name);
}

void DataDirectory::check_available_space(std::int64_t snapshot_bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(directory_, error);
  // A file system without a limit reports a capacity of 0.
  if (error || space.capacity == 0 || std::cmp_greater_equal(space.available, snapshot_bytes))
    return;
  throw_file_error(directory_,
                   "a snapshot of the tables requires {} bytes, but the disk has {} available",
                   snapshot_bytes, space.available);
}

void DataDirectory::check_space_for_load(ShardEngine& engine, const CheckpointRequest& load) const
    try {
  check_available_space(estimate_snapshot_bytes(engine, load));
} catch (const FileError& error) {
  throw DataDirectoryError(error.what());
}

bool DataDirectory::run_snapshot_task(ShardEngine& engine, bool is_due,
                                      FunctionRef<void(const std::string&)> commit_snapshot) try {
  if (!snapshot_task_) {
    if (!is_snapshot_required_ && !is_due) return false;
    snapshot_start_time_ = Clock::now();
    if (snapshot_start_time_ < snapshot_retry_time_) return false;
    begin_snapshot(engine);
  } else if (const std::optional<std::string> name = write_snapshot_chunk()) {
    commit_snapshot(*name);
    is_snapshot_required_ = has_snapshot_failed_ = false;
  }
  return true;
} catch (const FileError& error) {
  // After the rename, it is unknown which log would survive a power failure.
  if (!log_ || log_->is_replaced()) throw;
  abandon_snapshot(error);
  return true;
}

void DataDirectory::abandon_snapshot(const FileError& error) {
  snapshot_task_.reset();
  pending_snapshot_.reset();
  remove_orphaned_files();
  // Steps wait for each attempt, so attempts may take only a tenth of the time.
  const Clock::time_point now = Clock::now();
  snapshot_retry_time_ =
      now + std::max<Clock::duration>(std::chrono::seconds(1), 9 * (now - snapshot_start_time_));
  if (!std::exchange(has_snapshot_failed_, true))
    log_warning(fmt::format("cannot write a snapshot: {}. Retrying", error.what()));
}

void DataDirectory::begin_snapshot(ShardEngine& engine) {
  check_available_space(estimate_snapshot_bytes(engine));
  const Path directory = directory_ / (std::string(kSnapshotPrefix) + generate_unique_name());
  create_private_directory(directory);
  Manifest manifest = pending_snapshot_.emplace(directory, std::nullopt).make_empty_manifest();
  manifest.files.resize(engine.get_placement().get_shard_count());
  for (int i = 0; i < engine.get_table_count(); ++i) {
    ShardTable& table = engine.get_table(i);
    SavedTable& saved = manifest.add_table(table.get_options());
    saved.learning_rates = {table.get_optimizer().get_learning_rate()};
    saved.step_count = table.get_optimizer().read_step_count(engine.get_context());
    manifest.step = std::max(manifest.step, saved.step_count);
  }
  shard_index_ = engine.get_shard_index();
  snapshot_task_ = create_save_task(engine, snapshot_manifest_ = std::move(manifest));
}

std::optional<std::string> DataDirectory::write_snapshot_chunk() {
  if (snapshot_task_->process_chunk()) return std::nullopt;
  SaveResult::decode(snapshot_task_->get_result())
      .add_to_manifest(snapshot_manifest_, shard_index_);
  pending_snapshot_->commit(snapshot_manifest_);
  snapshot_task_.reset();
  pending_snapshot_.reset();
  return snapshot_manifest_.directory.filename();
}

void DataDirectory::rotate_log(const LogMetadata& metadata,
                               FunctionRef<void(WriteAheadLog::AppendRecord)> write_transactions) {
  WriteAheadLog::replace_log(
      get_log_path(),
      [&](WriteAheadLog::AppendRecord append) {
        append_bytes(append, -1, serialize_json(metadata));
        write_transactions(append);
      },
      get_full_reserve_bytes(std::ssize(metadata.state.workers)));
  log_.emplace(get_log_path());
  snapshot_name_ = metadata.snapshot;
  record_log_creation();
  remove_orphaned_files();
}

void DataDirectory::remove_orphaned_files() const {
  for (const fs::directory_entry& entry : fs::directory_iterator(directory_)) {
    const std::string name = entry.path().filename();
    if (name.starts_with(kTemporaryLogPrefix) || (is_snapshot_name(name) && name != snapshot_name_))
      fs::remove_all(entry.path());
  }
}

}  // namespace gradshard::detail
