#include "server/checkpoint/checkpoint_directory.h"

#include "server/checkpoint/dense_state.h"
#include "server/checkpoint/shard_file.h"
#include "server/protocol/encoding.h"

namespace gradshard::detail {

std::string encode_directory_request(DirectoryOperation operation, const Path& directory,
                                     std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(),
                   {std::to_string(static_cast<int>(operation)), directory.string()});
  return encode_string_list(arguments);
}

std::string CheckpointDirectory::execute_request(std::string_view request) try {
  const StringList items = decode_string_list(request, 2);
  const StringList arguments(items.begin() + 2, items.end());
  const int requested = parse_integer(items[0]);
  const auto is_operation = [=](DirectoryOperation operation) {
    return requested == static_cast<int>(operation);
  };
  const Path directory =
      path_resolver_.resolve_directory(items[1], !is_operation(DirectoryOperation::begin_save));
  if (is_operation(DirectoryOperation::open)) return encode_string_list(open_checkpoint(directory));
  if (is_operation(DirectoryOperation::list))
    return encode_string_list(list_checkpoints(directory));
  if (is_operation(DirectoryOperation::abort)) {
    const StringList aborted = pending_checkpoint_ ? StringList{items[1]} : StringList{};
    abort_save();
    return encode_string_list(aborted);
  }
  const bool has_two_arguments = is_operation(DirectoryOperation::commit) ||
                                 is_operation(DirectoryOperation::read_dense_state);
  if (arguments.size() < (has_two_arguments ? 2 : 1))
    throw_error("malformed checkpoint directory request: operation {} has only {} arguments",
                requested, arguments.size());
  if (is_operation(DirectoryOperation::begin_save))
    return encode_string_list(begin_save(directory, arguments));
  if (is_operation(DirectoryOperation::commit))
    return encode_string_list(commit_save(directory, arguments));
  if (is_operation(DirectoryOperation::read_dense_state)) {
    if (!is_data_directory_name(arguments[0]))
      throw_error("{:?} is not a valid data directory name", arguments[0].substr(0, 64));
    return encode_string_list(
        {read_dense_state_chunk({directory, arguments[0]}, parse_integer(arguments[1]))});
  }
  if (is_operation(DirectoryOperation::append_dense_state)) {
    // Otherwise the commit reports that the checkpoint was dropped.
    if (pending_checkpoint_) pending_checkpoint_->append_dense_state(arguments[0]);
    return {};
  }
  if (!is_operation(DirectoryOperation::append_manifest))
    throw_error("malformed checkpoint directory request: operation {} is unknown", requested);
  append_manifest(arguments[0]);
  return {};
} catch (const std::filesystem::filesystem_error& error) {
  throw FileError(error.what());
}

CheckpointDirectory::StringList CheckpointDirectory::begin_save(const Path& directory,
                                                                const StringList& arguments) {
  std::optional<RetentionPolicy> retention;
  if (const int keep_count = parse_integer(arguments[0]); keep_count > 0)
    retention = RetentionPolicy{keep_count, StringList(arguments.begin() + 1, arguments.end()),
                                &validation_cache_};
  pending_manifest_.clear();
  // A service's tables require a token, so other users must not read its checkpoints.
  const Manifest manifest =
      pending_checkpoint_.emplace(directory, retention, path_resolver_.has_root())
          .make_empty_manifest();
  return {path_resolver_.get_client_path(manifest.directory), manifest.data_directory};
}

void CheckpointDirectory::abort_save() {
  pending_checkpoint_.reset();
  std::string().swap(pending_manifest_);
}

void CheckpointDirectory::append_manifest(std::string_view chunk) {
  if (!pending_checkpoint_) return;  // The commit reports that it was dropped.
  if (std::ssize(pending_manifest_) + std::ssize(chunk) > kMaxManifestBytes)
    throw_error("cannot save a manifest of more than {} bytes", kMaxManifestBytes);
  pending_manifest_ += chunk;
}

CheckpointDirectory::StringList CheckpointDirectory::commit_save(const Path& directory,
                                                                 const StringList& arguments) {
  if (!pending_checkpoint_) {  // It was dropped on a disconnect, possibly after the commit.
    const Path committed_directory = get_committed_directory(directory);
    if (!is_committed_data_directory(committed_directory, arguments[0])) return {};
    sync_directory(committed_directory);
    sync_directory(committed_directory.parent_path());
    return {path_resolver_.get_client_path(committed_directory)};
  }
  append_manifest(arguments[1]);
  const Manifest manifest = Manifest::parse(directory, std::exchange(pending_manifest_, {}));
  const Manifest pending = pending_checkpoint_->make_empty_manifest();
  if (pending.directory != manifest.directory || pending.data_directory != manifest.data_directory)
    throw_error("cannot commit {}: it is not the pending checkpoint", manifest.directory.string());
  check_data_files(manifest);  // Replace the previous checkpoint only with a readable one.
  const Path committed_directory = pending_checkpoint_->commit(manifest);
  pending_checkpoint_.reset();
  return {path_resolver_.get_client_path(committed_directory)};
}

CheckpointDirectory::StringList CheckpointDirectory::open_checkpoint(const Path& directory) const {
  if (!is_checkpoint(directory) && !list_series_checkpoints(directory).empty())
    throw_error("cannot load {}: it contains a series; use load_newest", directory.string());
  const Manifest manifest = Manifest::read(std::filesystem::absolute(directory));
  check_data_files(manifest);
  return {path_resolver_.get_client_path(manifest.directory), manifest.serialize_json()};
}

CheckpointDirectory::StringList CheckpointDirectory::list_checkpoints(const Path& series) const {
  const std::vector<Path> checkpoints =
      is_checkpoint(series) ? std::vector{series} : list_series_checkpoints(series);
  StringList items;
  for (const Path& directory : checkpoints)
    items.push_back(path_resolver_.get_client_path(directory));
  return items;
}

}  // namespace gradshard::detail
