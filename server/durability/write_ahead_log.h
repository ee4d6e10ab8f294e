#pragma once

#include <gradshard/tensor.h>

#include <cstdint>
#include <span>
#include <string_view>

#include "core/io/file.h"

// docs/log.md defines the format.

namespace gradshard::detail {

inline constexpr std::uint32_t kLogVersion = 2;

/// A file of checksummed records, which are appended and then synced in groups. After an exception
/// from any method but `stage_record`, it must not be used again.
class WriteAheadLog {
 public:
  /// Appends a record whose bytes are those of `parts`.
  using AppendRecord = FunctionRef<void(int worker_index, std::span<const Tensor> parts)>;
  using VisitRecord = FunctionRef<void(int worker_index, std::string_view bytes)>;

  /// Atomically replaces any file at `path` by a log with the records that `write_head` appends,
  /// and `reserve_bytes` of disk space for more.
  static void replace_log(const Path& path, FunctionRef<void(AppendRecord)> write_head,
                          std::int64_t reserve_bytes = 0);

  /// Records are appended after the head, until `replay_records` has found the last one.
  explicit WriteAheadLog(const Path& path);

  /// From 1 to kLogVersion. All versions frame their records alike.
  std::uint32_t get_version() const { return version_; }
  std::int64_t get_byte_count() const { return end_; }
  std::int64_t get_bytes_after_head() const { return end_ - head_end_; }
  /// Whether `replace_log` has put another log at this one's path.
  bool is_replaced() const;

  /// Visits each record, erases a torn tail, and syncs. Throws FileError, and changes nothing, if a
  /// record that had been synced is corrupt or missing.
  void replay_records(VisitRecord visit);

  /// Writes the body of the next record, which recovery ignores until `append_staged_record`.
  /// Throws FileError, and keeps the log usable, unless the disk has space for the record and for
  /// `reserve_bytes` more. Replaces a record that was staged but not appended.
  void stage_record(std::span<const Tensor> parts, std::int64_t reserve_bytes);
  void append_staged_record(int worker_index);
  bool has_unsynced_records() const { return synced_bytes_ < end_; }
  /// Returns once all records would survive a power failure.
  void sync_records();

  struct RecordBody {
    std::int64_t byte_count = 0;
    std::uint64_t checksum = 0;
  };

 private:
  void read_sync_marks();
  void write_sync_mark();
  void extend_file(std::int64_t file_bytes);
  void allocate_space(std::int64_t required_bytes);
  /// Whether a record after `offset` shows that the bytes at `offset` had been synced.
  bool was_synced(std::int64_t offset) const;
  void erase_torn_tail() const;

  File file_;
  std::uint32_t version_ = 0;
  std::uint64_t salt_ = 0;
  std::int64_t head_end_ = 0;
  std::int64_t end_ = 0;
  std::int64_t synced_bytes_ = 0;
  std::int64_t allocated_bytes_ = 0;  // The size of the file.
  int next_mark_index_ = 0;
  RecordBody staged_body_;
};

}  // namespace gradshard::detail
