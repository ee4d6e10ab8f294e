#include "server/checkpoint/validation_cache.h"

#include <sys/stat.h>

#include <algorithm>

#include "server/checkpoint/shard_file.h"

namespace gradshard::detail {

ValidationCache::FileVersion ValidationCache::FileVersion::read(std::string path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return {std::move(path), {}};
  return {std::move(path),
          {static_cast<std::int64_t>(status.st_ino), status.st_size, status.st_ctim.tv_sec,
           status.st_ctim.tv_nsec}};
}

std::optional<std::string> ValidationCache::validate_checkpoint(const Path& directory) {
  const auto is_unchanged = [](const FileVersion& file) {
    return FileVersion::read(file.path) == file;
  };
  if (const auto found = entries_.find(directory.native()); found != entries_.end()) {
    if (std::ranges::all_of(found->second.files, is_unchanged)) return found->second.data_directory;
    entries_.erase(found);
  }
  try {
    std::vector files{FileVersion::read(directory / kManifestName)};
    const Manifest manifest = Manifest::read(directory);
    for (int i = 0; i < manifest.get_shard_count(); ++i)
      files.push_back(FileVersion::read(manifest.get_shard_path(i)));
    files.push_back(FileVersion::read(manifest.get_dense_state_path()));
    check_data_files(manifest);
    entries_[directory.native()] = {manifest.data_directory, std::move(files)};
    return manifest.data_directory;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace gradshard::detail
