#pragma once

#include <functional>
#include <optional>

#include "comm/byte_stream.h"
#include "server/protocol/request.h"

namespace gradshard::detail {

/// Decodes the requests of an untrusted byte stream. It checks every size before it allocates.
class RequestReader {
 public:
  /// Throws InvalidArgument if there is no such table.
  using GetTableOptions = std::function<const TableOptions&(int table_index)>;
  /// Returns whether the request may take `bytes` now, and throws if it never may.
  using Admit = FunctionRef<bool(const RequestHeader& header, std::int64_t bytes)>;

  /// Ids and values are allocated from `row_pool`.
  RequestReader(Context& context, MemoryPool& row_pool, GetTableOptions get_table_options)
      : context_(context), row_pool_(row_pool), get_table_options_(std::move(get_table_options)) {}

  /// Returns the next request once it is complete. After it has thrown, the position in `stream` is
  /// undefined.
  std::optional<Request> poll_request(ByteStream& stream, Admit admit);

  bool has_partial_request() const { return state_ > State::reading_header; }
  std::int64_t get_partial_request_bytes() const {
    return has_partial_request() ? admitted_bytes_ : 0;
  }

 private:
  enum class State : std::uint8_t { idle, reading_header, reading_tables, reading_rows };

  const RequestHeader& get_header() const { return get_records<RequestHeader>(header_).front(); }
  WireFormat get_values_format(const TableRequestHeader& table) const;
  // Each returns a lower bound of the request's memory.
  std::int64_t validate_header() const;
  std::int64_t validate_table_headers() const;
  void receive_table_headers(ByteStream& stream);
  void receive_rows(ByteStream& stream);

  Context& context_;
  MemoryPool& row_pool_;
  GetTableOptions get_table_options_;
  State state_ = State::idle;
  std::int64_t admitted_bytes_ = 0;
  Tensor header_;
  Tensor table_headers_;
  Tensor payload_;
  Request request_;
};

}  // namespace gradshard::detail
