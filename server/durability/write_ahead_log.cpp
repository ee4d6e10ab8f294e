#include "server/durability/write_ahead_log.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "comm/log.h"
#include "core/io/checksum.h"
#include "core/io/random.h"

namespace gradshard::detail {
namespace {

constexpr std::array kFileMagic{'g', 'r', 'a', 'd', 's', 'h', 'a', 'r', 'd', 'l', 'o', 'g'};
constexpr std::array kRecordMagic{'R', 'E', 'C', 'D'};

struct FileHeader {
  std::array<char, 12> magic = kFileMagic;
  std::uint32_t version = kLogVersion;
  std::uint64_t salt = 0;
  std::int64_t head_end = 0;
  std::uint64_t checksum = 0;
};

/// Two follow the header, except in version 1. They are overwritten alternately, each after a sync,
/// so a power failure can tear only one.
struct SyncMark {
  std::int64_t synced_bytes = 0;
  std::uint64_t checksum = 0;
};
using SyncMarks = std::array<SyncMark, 2>;

struct RecordHeader {
  std::array<char, 4> magic = kRecordMagic;
  std::int32_t worker_index = 0;
  std::int64_t body_bytes = 0;
  std::int64_t synced_bytes = 0;  ///< Of the file, when this record was written.
  std::uint64_t body_checksum = 0;
  std::uint64_t checksum = 0;
};

constexpr std::int64_t kRecordHeaderBytes = sizeof(RecordHeader);
constexpr std::int64_t kScanWindowBytes = 1 << 20;

template <class Header>
std::uint64_t compute_header_checksum(const Header& header, std::uint64_t seed = 0) {
  return compute_checksum(&header, offsetof(Header, checksum), seed);
}

SyncMark make_sync_mark(std::int64_t synced_bytes, std::uint64_t salt) {
  SyncMark mark{synced_bytes};
  mark.checksum = compute_header_checksum(mark, salt);
  return mark;
}

WriteAheadLog::RecordBody write_record_body(const File& file, std::int64_t record_offset,
                                            std::span<const Tensor> parts) {
  constexpr std::int64_t kChunkBytes = 256 << 10;  // It is still cached when it is written.
  WriteAheadLog::RecordBody body;
  body.checksum = compute_chunked_checksum([&](ChecksumSink add_bytes) {
    for (const Tensor& part : parts) {
      for (std::int64_t first = 0; first < part.bytes(); first += kChunkBytes) {
        const char* chunk = static_cast<const char*>(part.raw()) + first;
        const std::int64_t bytes = std::min(kChunkBytes, part.bytes() - first);
        add_bytes(chunk, bytes);
        file.write(record_offset + kRecordHeaderBytes + body.byte_count, chunk, bytes);
        body.byte_count += bytes;
      }
    }
  });
  return body;
}

/// Returns the record's end. The salt and offset keep a table's rows from looking like a record.
std::int64_t write_record_header(const File& file, std::uint64_t salt, std::int64_t offset,
                                 RecordHeader header, WriteAheadLog::RecordBody body) {
  header.body_bytes = body.byte_count;
  header.body_checksum = body.checksum;
  header.checksum = compute_header_checksum(header, salt + offset);
  file.write(offset, &header, sizeof header);
  return offset + kRecordHeaderBytes + body.byte_count;
}

std::optional<RecordHeader> read_record_header(const File& file, std::uint64_t salt,
                                               std::int64_t offset) {
  if (offset + kRecordHeaderBytes > file.size()) return std::nullopt;
  RecordHeader header;
  file.read(offset, &header, sizeof header);
  if (header.checksum != compute_header_checksum(header, salt + offset)) return std::nullopt;
  return header;
}

}  // namespace

void WriteAheadLog::replace_log(const Path& path, FunctionRef<void(AppendRecord)> write_head,
                                std::int64_t reserve_bytes) {
  replace_file(
      path,
      [&](const File& file) {
        FileHeader header{.salt = generate_random_number(),
                          .head_end = sizeof header + sizeof(SyncMarks)};
        write_head([&](int worker_index, std::span<const Tensor> parts) {
          header.head_end = write_record_header(file, header.salt, header.head_end,
                                                {.worker_index = worker_index},
                                                write_record_body(file, header.head_end, parts));
        });
        header.checksum = compute_header_checksum(header);
        file.write(0, &header, sizeof header);
        SyncMarks marks;
        marks.fill(make_sync_mark(header.head_end, header.salt));
        file.write(sizeof header, marks.data(), sizeof marks);
        if (reserve_bytes > 0) file.allocate(header.head_end, reserve_bytes);
      },
      File::kPrivateMode);
}

WriteAheadLog::WriteAheadLog(const Path& path) : file_(File::open_read_write(path)) {
  FileHeader header;
  file_.read(0, &header, sizeof header);
  if (header.magic != kFileMagic) throw_file_error(path, "it is not a service's log");
  if (header.version < 1 || header.version > kLogVersion)
    throw_file_error(path, "it has format version {}, but this release reads versions 1 to {}",
                     header.version, kLogVersion);
  if (header.checksum != compute_header_checksum(header))
    throw_file_error(path, "it is corrupt: its header has a wrong checksum");
  version_ = header.version;
  salt_ = header.salt;
  head_end_ = end_ = synced_bytes_ = header.head_end;
  allocated_bytes_ = file_.size();
  if (version_ > 1) read_sync_marks();
}

bool WriteAheadLog::is_replaced() const { return WriteAheadLog(file_.get_path()).salt_ != salt_; }

void WriteAheadLog::read_sync_marks() {
  SyncMarks marks;
  file_.read(sizeof(FileHeader), marks.data(), sizeof marks);
  for (SyncMark& mark : marks) {
    if (mark.checksum != compute_header_checksum(mark, salt_)) mark.synced_bytes = -1;
  }
  next_mark_index_ = marks[0].synced_bytes > marks[1].synced_bytes ? 1 : 0;
  synced_bytes_ = marks[1 - next_mark_index_].synced_bytes;
  if (synced_bytes_ < head_end_)
    throw_file_error(file_.get_path(), "it is corrupt: neither sync mark in its header is valid");
}

// The next sync makes the mark durable. Until then it survives a kill, but not a power failure.
void WriteAheadLog::write_sync_mark() {
  synced_bytes_ = end_;
  if (version_ == 1) return;
  const SyncMark mark = make_sync_mark(synced_bytes_, salt_);
  file_.write(sizeof(FileHeader) + next_mark_index_ * sizeof mark, &mark, sizeof mark);
  next_mark_index_ = 1 - next_mark_index_;
}

void WriteAheadLog::replay_records(VisitRecord visit) {
  const std::int64_t size = file_.size();
  std::string body;
  end_ = sizeof(FileHeader) + (version_ > 1 ? sizeof(SyncMarks) : 0);
  while (const auto header = read_record_header(file_, salt_, end_)) {
    const std::int64_t first = end_ + kRecordHeaderBytes;
    if (header->body_bytes < 0 || header->body_bytes > size - first) break;
    body.resize(header->body_bytes);
    file_.read(first, body.data(), header->body_bytes);
    if (compute_checksum(body.data(), body.size()) != header->body_checksum) break;
    if (!body.empty()) visit(header->worker_index, body);
    end_ = first + header->body_bytes;
  }
  if (size < synced_bytes_) {
    throw_file_error(file_.get_path(),
                     "it is truncated: it has {} bytes, but {} were synced, so acknowledged "
                     "requests are lost; restore the directory, or remove it and load a checkpoint",
                     size, synced_bytes_);
  }
  if (end_ < synced_bytes_ || was_synced(end_))
    throw_file_error(file_.get_path(),
                     "it is corrupt in the record at byte {}, which had been synced", end_);
  erase_torn_tail();
  // What a killed process wrote may be only in the page cache, and clients will now rely on it.
  file_.sync();
  write_sync_mark();
}

// Zeros replace it, because truncation would release the reserved space.
void WriteAheadLog::erase_torn_tail() const {
  std::int64_t tail_end = end_;
  for (std::int64_t first = end_; first < allocated_bytes_; first += kScanWindowBytes) {
    const std::string window =
        file_.read_text(first, std::min(kScanWindowBytes, allocated_bytes_ - first));
    const std::size_t last_index = window.find_last_not_of('\0');
    if (last_index == std::string::npos) continue;
    file_.write_text(first, std::string(last_index + 1, '\0'));
    tail_end = first + static_cast<std::int64_t>(last_index) + 1;
  }
  if (tail_end > end_)
    log_warning(
        fmt::format("{}: dropping a torn tail of {} bytes, from an incomplete or rejected request",
                    file_.get_path().string(), tail_end - end_));
}

bool WriteAheadLog::was_synced(std::int64_t offset) const {
  const std::string_view magic(kRecordMagic);
  for (std::int64_t first = offset, size = file_.size(); first < size; first += kScanWindowBytes) {
    const std::string window =
        file_.read_text(first, std::min(kScanWindowBytes + std::ssize(magic), size - first));
    for (auto i = window.find(magic); i != std::string::npos; i = window.find(magic, i + 1)) {
      const auto header = read_record_header(file_, salt_, first + static_cast<std::int64_t>(i));
      if (header && header->synced_bytes > offset) return true;
    }
  }
  return false;
}

void WriteAheadLog::extend_file(std::int64_t file_bytes) {
  try {
    file_.allocate(allocated_bytes_, file_bytes - allocated_bytes_);
  } catch (const FileError&) {
    file_.truncate(allocated_bytes_);  // A partial allocation would leave the disk no space at all.
    throw;
  }
  allocated_bytes_ = file_bytes;
}

void WriteAheadLog::allocate_space(std::int64_t required_bytes) {
  constexpr std::int64_t kMaxGrowthBytes = 4 << 20;
  if (required_bytes <= allocated_bytes_) return;
  try {
    extend_file(required_bytes + std::min(required_bytes / 8, kMaxGrowthBytes));
  } catch (const FileError&) {
    extend_file(required_bytes);  // The request may fit without the space for later ones.
  }
}

// Allocation alone would not suffice: a copy-on-write file system can still fail the write.
void WriteAheadLog::stage_record(std::span<const Tensor> parts, std::int64_t reserve_bytes) {
  std::int64_t record_end = end_ + kRecordHeaderBytes;
  for (const Tensor& part : parts) record_end += part.bytes();
  allocate_space(record_end + reserve_bytes);
  staged_body_ = write_record_body(file_, end_, parts);
}

void WriteAheadLog::append_staged_record(int worker_index) {
  end_ = write_record_header(file_, salt_, end_,
                             {.worker_index = worker_index, .synced_bytes = synced_bytes_},
                             staged_body_);
}

void WriteAheadLog::sync_records() {
  try {
    file_.sync();
  } catch (const FileError&) {
    // The kernel may now treat those pages as clean, and a restart would rely on them.
    file_.truncate(synced_bytes_);
    throw;
  }
  write_sync_mark();
}

}  // namespace gradshard::detail
