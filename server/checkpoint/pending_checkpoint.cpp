#include "server/checkpoint/pending_checkpoint.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <ranges>

#include "comm/log.h"

namespace gradshard::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPendingSuffix = ".partial";

std::string get_series_entry_name(std::int64_t sequence_number) {
  return fmt::format("checkpoint-{:06}", sequence_number);
}

/// Returns the entries' names.
std::vector<std::string> list_directory(const Path& directory) {
  std::error_code error;
  std::vector<std::string> names;
  for (fs::directory_iterator entry(directory, error); entry != fs::directory_iterator();
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error != std::errc::no_such_file_or_directory)
    throw_file_error(directory, "cannot list the directory: {}", error.message());
  return names;
}

/// The committed entries by sequence number, or with `is_pending` the uncommitted ones.
std::map<std::int64_t, std::string> list_series_entries(const Path& series,
                                                        bool is_pending = false) {
  std::map<std::int64_t, std::string> series_entries;
  for (std::string& name : list_directory(series)) {
    if (name.ends_with(kPendingSuffix) != is_pending) continue;
    std::int64_t sequence_number = 0;
    std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), sequence_number);
    if (name == get_series_entry_name(sequence_number) + (is_pending ? kPendingSuffix : "") &&
        sequence_number < INT64_MAX)
      series_entries[sequence_number] = std::move(name);
  }
  return series_entries;
}

/// Removes temporary manifests, and data directories that the manifest does not reference.
void remove_orphaned_files(const Path& directory) {
  sync_directory(directory);  // Otherwise a power failure could restore the previous manifest.
  std::string current_data_directory;
  try {
    if (is_checkpoint(directory)) current_data_directory = Manifest::read(directory).data_directory;
  } catch (const Error&) {
    return;  // The manifest is unreadable, and the data may be the only copy.
  }
  for (const std::string& name : list_directory(directory)) {
    const bool is_temporary_manifest = name.starts_with(std::string(kManifestName) + ".partial-");
    if (is_temporary_manifest || (is_data_directory_name(name) && name != current_data_directory))
      fs::remove_all(directory / name);
  }
}

void remove_checkpoint(const Path& directory) {
  if (fs::is_symlink(directory)) return;
  fs::remove(directory / kManifestName);
  remove_orphaned_files(directory);
  if (fs::is_empty(directory)) fs::remove(directory);
}

bool has_data_directory(const Path& directory) {
  return fs::is_directory(directory) &&
         std::ranges::any_of(list_directory(directory), is_data_directory_name);
}

Path create_root_directory(const Path& directory, bool is_private) {
  if (directory.empty()) throw_error("the checkpoint path must not be empty");
  if (is_private) {
    if (!fs::exists(directory.parent_path())) create_private_directory(directory.parent_path());
    create_private_directory(directory);
    fs::permissions(directory, fs::perms::group_all | fs::perms::others_all,
                    fs::perm_options::remove);
  } else {
    create_synced_directories(directory);
  }
  return fs::absolute(directory);
}

}  // namespace

bool is_checkpoint(const Path& directory) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(directory / kManifestName, error);
  if (status.type() == fs::file_type::none)
    throw_file_error(directory, "cannot access the directory: {}", error.message());
  return fs::exists(status);
}

bool is_committed_data_directory(const Path& directory, std::string_view data_directory) try {
  return Manifest::read(directory).data_directory == data_directory;
} catch (const Error&) {
  return false;
}

std::vector<Path> list_series_checkpoints(const Path& series) {
  std::vector<Path> checkpoints;
  for (const auto& [sequence_number, name] : list_series_entries(series)) {
    const Path entry = series / name;
    if (is_checkpoint(entry) || has_data_directory(entry)) checkpoints.push_back(entry);
  }
  std::ranges::reverse(checkpoints);
  return checkpoints;
}

Path get_committed_directory(Path pending_directory) {
  const std::string name = pending_directory.filename();
  const bool is_series_entry = name.starts_with("checkpoint-") && name.ends_with(kPendingSuffix);
  return is_series_entry ? pending_directory.replace_extension() : pending_directory;
}

PendingCheckpoint::PendingCheckpoint(const Path& directory,
                                     std::optional<RetentionPolicy> retention, bool is_private)
    : root_(create_root_directory(directory, is_private)),
      retention_(std::move(retention)),
      lock_(File::lock(root_ / "gradshard.lock", "another job")),
      directory_(root_) {
  // In a directory with both kinds, a load would find only one.
  if (retention_ ? is_checkpoint(root_) : !list_series_checkpoints(root_).empty()) {
    throw_error(
        "cannot save to {}: it contains {}", root_.string(),
        retention_ ? "a single checkpoint, not a series" : "a series, not a single checkpoint");
  }
  clean_up_directory();
  if (retention_) {
    const auto series_entries = list_series_entries(root_);
    directory_ /=
        get_series_entry_name(series_entries.empty() ? 1 : series_entries.rbegin()->first + 1) +
        kPendingSuffix;
  }
  try {
    create_synced_directories(directory_ / data_directory_);
  } catch (const FileError&) {
    clean_up_directory();
    throw;
  }
}

PendingCheckpoint::~PendingCheckpoint() { clean_up_directory(); }

// Writeback starts at once, so that the commit does not block a service for long.
void PendingCheckpoint::append_dense_state(std::string_view chunk) {
  constexpr std::int64_t kMaxUnflushedStateBytes = 64 << 20;
  if (!dense_state_)
    dense_state_.emplace(File::create(make_empty_manifest().get_dense_state_path()));
  const std::int64_t offset = dense_state_->size();
  dense_state_->write_text(offset, chunk);
  dense_state_->start_writeback(offset, std::ssize(chunk), offset - kMaxUnflushedStateBytes);
}

Path PendingCheckpoint::commit(const Manifest& manifest) {
  if (dense_state_) dense_state_->sync();
  sync_directory(directory_ / data_directory_);
  replace_file(manifest.get_path(), [&](const File& file) {
    file.write_text(0, manifest.serialize_json());
    may_have_manifest_ = true;
  });
  if (!retention_) return directory_;

  // After the rename, a missing manifest indicates corruption, not an interrupted save.
  Path committed_directory = get_committed_directory(directory_);
  std::error_code error;
  fs::rename(directory_, committed_directory, error);
  if (error) throw_file_error(directory_, "cannot rename the directory: {}", error.message());
  sync_directory(root_);
  is_committed_ = true;
  return committed_directory;
}

void PendingCheckpoint::clean_up_directory() const noexcept {
  try {
    // Without a manifest, other data directories may be the only copy of a checkpoint.
    const bool keeps_other_data = !retention_ && !is_checkpoint(root_);
    // This needs neither a sync nor a readable manifest, so it also works on a full disk.
    if (!may_have_manifest_ || keeps_other_data) fs::remove_all(directory_ / data_directory_);
    if (keeps_other_data) return;
    if (!retention_) return remove_orphaned_files(root_);
    if (is_committed_) return remove_old_checkpoints();
    for (const auto& [sequence_number, name] : list_series_entries(root_, true))
      remove_checkpoint(root_ / name);
  } catch (const std::exception& error) {
    log_warning(fmt::format("cannot remove old checkpoint data: {}", error.what()));
  }
}

void PendingCheckpoint::remove_old_checkpoints() const {
  const auto series_entries = list_series_entries(root_);
  if (std::ssize(series_entries) <= retention_->keep_count) return;
  ValidationCache& cache = *retention_->validation_cache;
  int kept_count = 0;
  for (const std::string& name : series_entries | std::views::values | std::views::reverse) {
    const Path entry_path = root_ / name;
    const bool is_old = kept_count == retention_->keep_count;
    const auto data_directory = is_old ? std::nullopt : cache.validate_checkpoint(entry_path);
    if (data_directory) {
      if (!std::ranges::contains(retention_->corrupt_data_directories, *data_directory))
        ++kept_count;
    } else if (fs::is_directory(entry_path) &&
               (fs::is_empty(entry_path) ||
                (is_old && (is_checkpoint(entry_path) || has_data_directory(entry_path))))) {
      remove_checkpoint(entry_path);
      cache.remove_checkpoint(entry_path);
    }
  }
}

}  // namespace gradshard::detail
