#pragma once

#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/throw_error.h"
#include "core/tensor/context.h"

// Transports move tensors. These functions put headers and payloads into tensors on the host.

namespace gradshard::detail {

template <class Record>
Tensor allocate_records(Context& context, std::int64_t count = 1) {
  return context.allocate_tensor({count, sizeof(Record)}, DType::byte, Device::cpu());
}

template <class Record>
std::span<const Record> get_records(const Tensor& buffer) {
  return {static_cast<const Record*>(buffer.raw()), buffer.bytes() / sizeof(Record)};
}

template <class Record>
Tensor encode_records(Context& context, std::span<const Record> records) {
  Tensor buffer = allocate_records<Record>(context, std::ssize(records));
  if (!records.empty()) std::memcpy(buffer.mutable_raw(), records.data(), records.size_bytes());
  return buffer;
}

template <class Record>
Tensor encode_record(Context& context, const Record& record) {
  return encode_records(context, std::span(&record, 1));
}

inline Tensor encode_bytes(Context& context, std::string_view bytes) {
  return encode_records<char>(context, bytes);
}

inline std::string_view get_bytes(const Tensor& buffer) {
  return std::string_view(get_records<char>(buffer));
}

/// Returns the record at `offset` of a payload. Throws InvalidArgument if that is too short.
template <class Record>
Record decode_record(std::string_view payload, std::size_t offset = 0) {
  if (payload.size() < offset + sizeof(Record))
    throw_error("malformed payload: expected at least {} bytes, got {}", offset + sizeof(Record),
                payload.size());
  Record record;
  payload.copy(reinterpret_cast<char*>(&record), sizeof record, offset);
  return record;
}

/// Each item is its length in decimal, a colon and its bytes.
std::string encode_string_list(const std::vector<std::string>& items);
// These throw InvalidArgument if `text` is malformed.
std::vector<std::string> decode_string_list(std::string_view text, std::size_t min_item_count = 0);
int parse_integer(std::string_view text);

}  // namespace gradshard::detail
