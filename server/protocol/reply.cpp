#include "server/protocol/reply.h"

#include <utility>

#include "core/base/throw_error.h"
#include "server/protocol/encoding.h"

namespace gradshard::detail {

static_assert(sizeof(ReplyHeader) == 24 && sizeof(SessionReplyHeader) == 56);

std::string RequestError::encode() const {
  return encode_string_list(
      {std::to_string(std::to_underlying(status)), message, std::to_string(full_table_index)});
}

RequestError RequestError::decode(std::string_view payload) {
  const std::vector<std::string> items = decode_string_list(payload, 2);
  const int status = parse_integer(items[0]);
  if ((status < 1 || status > std::to_underlying(Status::invalid_argument)) &&
      status != std::to_underlying(Status::data_directory_error)) {
    throw_error("invalid abort request: status must be from 1 to 5, or 8, got {}", status);
  }
  return {static_cast<Status>(status), items[1], items.size() > 2 ? parse_integer(items[2]) : -1};
}

ReplyHeader Reply::get_encoded_header() const {
  ReplyHeader encoded = header;
  encoded.payload_bytes = static_cast<std::int32_t>(payload.size());
  return encoded;
}

Expected<> capture_error(FunctionRef<void()> body) {
  try {
    body();
    return {};
  } catch (const InvalidArgument& error) {
    return std::unexpected(RequestError{Status::invalid_argument, error.what()});
  } catch (const FullTableError& error) {
    return std::unexpected(RequestError{Status::out_of_memory, error.what(), error.table_index});
  } catch (const OutOfMemory& error) {
    return std::unexpected(RequestError{Status::out_of_memory, error.what()});
  } catch (const DeviceError& error) {
    return std::unexpected(RequestError{Status::device_error, error.what()});
  } catch (const DataDirectoryError& error) {
    return std::unexpected(RequestError{Status::data_directory_error, error.what()});
  } catch (const FileError& error) {
    return std::unexpected(RequestError{Status::file_error, error.what()});
  }
}

Reply capture_reply(FunctionRef<Reply()> body) {
  Reply reply;
  const Expected<> result = capture_error([&] { reply = body(); });
  return result ? reply : Reply::from_error(result.error());
}

void throw_status_error(const RequestError& error) {
  switch (error.status) {
    case Status::mismatch:
      throw MismatchError(error.message);
    case Status::out_of_memory:
      if (error.full_table_index >= 0) throw FullTableError(error.message, error.full_table_index);
      throw OutOfMemory(error.message);
    case Status::device_error:
      throw DeviceError(error.message);
    case Status::file_error:
      throw FileError(error.message);
    case Status::data_directory_error:
      throw DataDirectoryError(error.message);
    default:
      throw InvalidArgument(error.message);
  }
}

}  // namespace gradshard::detail
