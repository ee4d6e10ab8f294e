#include "tests/simulation/environment/disk.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>

#include "tests/simulation/environment/failure.h"

namespace gradshard::simulation {
namespace {

/// An empty `path` stands for `descriptor` itself.
struct stat get_file_status(int descriptor, const fs::path& path) {
  struct stat status{};
  if (fstatat(descriptor, path.c_str(), &status, AT_EMPTY_PATH) != 0)
    throw_violation("fstatat of '{}' failed with errno {}", path.string(), errno);
  return status;
}

}  // namespace

void Disk::Inode::persist_write(const Write& write) {
  const std::size_t end = write.offset + write.bytes.size();
  if (write.is_truncation || end > durable_bytes.size()) durable_bytes.resize(end);
  durable_bytes.replace(write.offset, write.bytes.size(), write.bytes);
}

void Disk::Inode::persist_change(const Entries& change) {
  for (const auto& [name, inode] : change) {
    durable_entries.erase(name);
    if (inode) durable_entries.emplace(name, inode);
  }
}

const std::shared_ptr<Disk::Inode>& Disk::get_inode(int directory_descriptor,
                                                    const fs::path& path) {
  const auto found = inodes_.find(get_file_status(directory_descriptor, path).st_ino);
  if (found == inodes_.end())
    throw_violation("'{}' is outside all volumes, or libc.cpp missed its creation", path.string());
  return found->second;
}

void Disk::create_volume(const fs::path& volume) {
  restore_tree(std::make_shared<Inode>(true), volume, 0);
}

void Disk::record_creation(const fs::path& path) {
  const struct stat status = get_file_status(AT_FDCWD, path);
  const auto inode = inodes_[status.st_ino] = std::make_shared<Inode>(S_ISDIR(status.st_mode));
  get_inode(AT_FDCWD, path.parent_path())->unsynced_changes.push_back({{path.filename(), inode}});
}

void Disk::record_rename(const fs::path& old_path, const fs::path& new_path) {
  if (old_path.parent_path() != new_path.parent_path())
    throw_violation("renaming '{}' into another directory is not simulated", old_path.string());
  const Entries change{{old_path.filename(), nullptr},
                       {new_path.filename(), get_inode(AT_FDCWD, new_path)}};
  get_inode(AT_FDCWD, new_path.parent_path())->unsynced_changes.push_back(change);
}

void Disk::record_removal(int directory_descriptor, const fs::path& path) {
  get_inode(directory_descriptor, path.parent_path())
      ->unsynced_changes.push_back({{path.filename(), nullptr}});
}

void Disk::record_write(int descriptor, std::size_t offset, std::string_view bytes) {
  get_inode(descriptor, {})->unsynced_writes.emplace_back(offset, std::string(bytes));
}

void Disk::record_truncation(int descriptor, std::size_t size) {
  get_inode(descriptor, {})->unsynced_writes.push_back({.offset = size, .is_truncation = true});
}

void Disk::record_sync(int descriptor) {
  const auto found = inodes_.find(get_file_status(descriptor, {}).st_ino);
  if (found == inodes_.end()) return;  // A directory above the volumes.
  Inode& inode = *found->second;
  for (const Write& write : std::exchange(inode.unsynced_writes, {})) inode.persist_write(write);
  for (const Entries& change : std::exchange(inode.unsynced_changes, {}))
    inode.persist_change(change);
}

void Disk::fail_power(const fs::path& volume) {
  const std::shared_ptr<Inode> root = get_inode(AT_FDCWD, volume);
  fs::remove_all(volume);
  restore_tree(root, volume, random_.draw_from({0.1, 0.5, 1.0}));
}

void Disk::restore_tree(const std::shared_ptr<Inode>& inode, const fs::path& path,
                        double loss_probability) {
  discard_unsynced_data(*inode, path, loss_probability);
  if (inode->is_directory) {
    fs::create_directory(path);
  } else {
    std::ofstream(path, std::ios::binary) << inode->durable_bytes;
  }
  inodes_[get_file_status(AT_FDCWD, path).st_ino] = inode;
  for (const auto& [name, child] : inode->durable_entries)
    restore_tree(child, path / name, loss_probability);
}

void Disk::discard_unsynced_data(Inode& inode, const fs::path& path, double loss_probability) {
  const std::string name = path.filename();
  for (Write& write : std::exchange(inode.unsynced_writes, {})) {
    if (!random_.draw_bool(loss_probability)) {
      inode.persist_write(write);
    } else if (write.bytes.size() > 1 && random_.draw_bool(0.3)) {
      trace_.record(Event::torn_write, "{} at offset {}", name, write.offset);
      tear_write(write);
      inode.persist_write(write);
    } else {
      trace_.record(Event::lost_write, "{} at offset {}", name, write.offset);
    }
  }
  for (const Entries& change : std::exchange(inode.unsynced_changes, {})) {
    if (random_.draw_bool(loss_probability)) {
      trace_.record(Event::lost_directory_change, "{}/{}", name, change.begin()->first);
    } else {
      inode.persist_change(change);
    }
  }
}

/// Keeps a prefix or a suffix.
void Disk::tear_write(Write& write) {
  const std::size_t boundary = 1 + random_.draw_index(write.bytes.size() - 1);
  if (random_.draw_bool(0.5)) return write.bytes.resize(boundary);
  write.bytes.erase(0, boundary);
  write.offset += boundary;
}

}  // namespace gradshard::simulation
