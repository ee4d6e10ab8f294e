#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tests/simulation/environment/trace.h"

namespace gradshard::simulation {

namespace fs = std::filesystem;

/// Tracks which changes to real files are durable, with only the guarantees of POSIX: `fsync` of a
/// file covers its bytes, and `fsync` of a directory covers its entries. The real files play the
/// part of the page cache.
class Disk {
 public:
  Disk(Random& random, Trace& trace) : random_(random), trace_(trace) {}

  /// Creates a durable, empty directory that can lose power independently of other volumes.
  void create_volume(const fs::path& volume);
  /// Keeps, drops or tears each unsynced change, and rewrites the real files to match. No process
  /// may have a file of `volume` open.
  void fail_power(const fs::path& volume);

  // Each follows the successful system call. A relative path starts at `directory_descriptor`.

  void record_creation(const fs::path& path);
  void record_rename(const fs::path& old_path, const fs::path& new_path);
  void record_removal(int directory_descriptor, const fs::path& path);
  void record_write(int descriptor, std::size_t offset, std::string_view bytes);
  void record_truncation(int descriptor, std::size_t size);
  void record_sync(int descriptor);

 private:
  struct Inode;
  /// By name. In a change, null removes the entry.
  using Entries = std::map<std::string, std::shared_ptr<Inode>>;

  struct Write {
    std::size_t offset = 0;
    std::string bytes = {};
    bool is_truncation = false;  ///< To `offset` bytes.
  };

  struct Inode {
    bool is_directory = false;
    std::string durable_bytes = {};
    std::vector<Write> unsynced_writes = {};
    Entries durable_entries = {};
    std::vector<Entries> unsynced_changes = {};  ///< Each is atomic.

    void persist_write(const Write& write);
    void persist_change(const Entries& change);
  };

  const std::shared_ptr<Inode>& get_inode(int directory_descriptor, const fs::path& path);
  void discard_unsynced_data(Inode& inode, const fs::path& path, double loss_probability);
  void tear_write(Write& write);
  void restore_tree(const std::shared_ptr<Inode>& inode, const fs::path& path,
                    double loss_probability);

  Random& random_;
  Trace& trace_;
  std::map<ino_t, std::shared_ptr<Inode>> inodes_;  // By the number of the real inode.
};

}  // namespace gradshard::simulation
