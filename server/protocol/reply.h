#pragma once

#include <fmt/core.h>
#include <gradshard/error.h>

#include <cstdint>
#include <expected>
#include <string>
#include <string_view>

#include "core/base/function_ref.h"

// A reply is a header, its payload, and for a successful `pull` each table's rows.

namespace gradshard::detail {

/// The numbers are stored in logs.
enum class Status : std::uint8_t {
  ok = 0,
  // The request is rejected. It has changed nothing, and the cluster remains usable.
  mismatch = 1,
  out_of_memory = 2,
  device_error = 3,
  file_error = 4,
  invalid_argument = 5,
  /// The shard has stopped, or has ended the session.
  terminated = 6,
  /// A notice that precedes the reply. Its payload states what the request is waiting for.
  waiting = 7,
  /// A rejection, like `file_error`.
  data_directory_error = 8,
};

/// The reason for which a request is rejected.
struct RequestError {
  /// The payload of an `abort`. Decoding throws InvalidArgument.
  static RequestError decode(std::string_view payload);
  std::string encode() const;

  Status status = Status::invalid_argument;
  std::string message = {};
  /// With `out_of_memory`: a table that would have capacity for the step once keys expire, or -1.
  int full_table_index = -1;
};

/// A RequestError that has a `full_table_index`, as an exception.
struct FullTableError : OutOfMemory {
  FullTableError(const std::string& message, int table_index)
      : OutOfMemory(message), table_index(table_index) {}

  int table_index;
};

/// A shard cannot store a request or its effect. The files that the request names are not at fault.
struct DataDirectoryError : FileError {
  using FileError::FileError;
};

template <class T = void>
using Expected = std::expected<T, RequestError>;

struct ReplyFlags {
  /// Whether any worker's `step` had its `user_flag` set.
  bool user_flag : 1 = false;
  /// Whether a save or load in lockstep needs a `continue_task`.
  bool task_has_more_work : 1 = false;
  /// With `Status::waiting`: whether the wait is making progress, which restarts the timeout.
  bool is_progressing : 1 = false;
  /// Whether the error is that of a worker's `abort`, and not of this worker's request.
  bool is_aborted : 1 = false;
  std::uint16_t reserved : 12 = 0;
};

struct ReplyHeader {
  Status status = Status::ok;
  std::uint8_t reserved = 0;
  ReplyFlags flags = {};
  std::int32_t payload_bytes = 0;  ///< Encoding sets it.
  /// After an `assign`: the first worker with `has_more_rows`, or -1.
  std::int32_t next_assign_worker = -1;
  std::int32_t full_table_index = -1;  ///< See RequestError.
  std::int64_t skipped_row_count = 0;
};

struct SessionReplyHeader {
  ReplyHeader reply = {};
  std::int64_t committed_transaction_id = 0;  ///< The worker's last.
  std::int64_t worker_step_count = 0;
  std::int64_t log_sequence_number = 0;
  /// The step of the checkpoint that a read-only shard serves, or else -1.
  std::int64_t checkpoint_step = -1;
};

struct Reply {
  static Reply from_error(RequestError error) {
    return {{.status = error.status, .full_table_index = error.full_table_index},
            std::move(error.message)};
  }
  template <class... Args>
  static Reply format_error(Status status, fmt::format_string<Args...> message, Args&&... args) {
    return {{status}, fmt::format(message, std::forward<Args>(args)...)};
  }
  static Reply from_result(Expected<> result) {
    return result ? Reply{} : from_error(std::move(result.error()));
  }

  bool is_ok() const { return header.status == Status::ok; }
  ReplyHeader get_encoded_header() const;

  ReplyHeader header = {};
  std::string payload = {};  ///< A result, or an error message.
};

/// Returns the Error that `body` throws. A PeerError propagates, as it is fatal to the shard.
Expected<> capture_error(FunctionRef<void()> body);
/// Likewise, as a reply.
Reply capture_reply(FunctionRef<Reply()> body);
/// The inverse of `capture_error`.
[[noreturn]] void throw_status_error(const RequestError& error);

}  // namespace gradshard::detail
