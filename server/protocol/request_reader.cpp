#include "server/protocol/request_reader.h"

#include <utility>

#include "core/base/throw_error.h"

namespace gradshard::detail {

std::optional<Request> RequestReader::poll_request(ByteStream& stream, Admit admit) {
  const auto is_admitted = [&](std::int64_t bytes) {
    if (!admit(get_header(), bytes)) return false;
    admitted_bytes_ = bytes;
    return true;
  };
  while (!stream.is_receiving()) {
    switch (state_) {
      case State::idle:
        stream.receive(header_ = allocate_records<RequestHeader>(context_));
        state_ = State::reading_header;
        break;
      case State::reading_header:
        if (!is_admitted(validate_header())) return std::nullopt;
        receive_table_headers(stream);
        break;
      case State::reading_tables:
        if (!is_admitted(validate_table_headers())) return std::nullopt;
        receive_rows(stream);
        break;
      case State::reading_rows:
        state_ = State::idle;
        return std::exchange(request_, {});
    }
  }
  return std::nullopt;
}

std::int64_t RequestReader::validate_header() const {
  const RequestHeader& header = get_header();
  if (const int code = std::to_underlying(header.operation); code >= kOperationCount)
    throw_error("invalid request: operation {} is not supported by this shard", code);
  const OperationTraits& traits = get_traits(header.operation);
  if (header.reserved != 0 || header.flags.reserved != 0)
    throw_error("invalid {} request: it sets a flag that this shard does not support", traits.name);
  const auto check_count = [&](const char* field, std::int64_t count, std::int64_t max_count) {
    if (count >= 0 && count <= max_count) return;
    throw_error("invalid {} request: {} must be from 0 to {}, got {}", traits.name, field,
                max_count, count);
  };
  check_count("table_count", header.table_count, traits.has_tables ? kMaxTableCount : 0);
  const std::int64_t bytes_per_table = header.operation == Operation::step ? 16 : 8;
  const std::int64_t parameter_bytes =
      traits.is_transaction ? bytes_per_table * header.table_count : 0;
  check_count("payload_bytes", header.payload_bytes,
              traits.has_tables ? parameter_bytes : kMaxPayloadBytes);
  // A table takes more memory decoded than encoded.
  return header.table_count * std::int64_t{sizeof(TableRows)} + header.payload_bytes;
}

WireFormat RequestReader::get_values_format(const TableRequestHeader& table) const {
  const Operation operation = get_header().operation;
  const WireFormat format = get_wire_format(get_table_options_(table.table_index), get_header());
  return {operation == Operation::pull ? 0 : format.column_count, format.dtype};
}

std::int64_t RequestReader::validate_table_headers() const {
  constexpr std::int64_t kSaturatedBytes = std::int64_t{1} << 60;
  std::int64_t bytes = header_.bytes() + table_headers_.bytes() + payload_.bytes();
  for (const TableRequestHeader& table : get_records<TableRequestHeader>(table_headers_)) {
    if (table.row_count < 0 || table.row_count > kMaxIdCount)
      throw_error("invalid request: row_count must be from 0 to {}, got {}", kMaxIdCount,
                  table.row_count);
    bytes = std::min(bytes + table.row_count * get_values_format(table).get_row_and_id_bytes(),
                     kSaturatedBytes);
  }
  return bytes;
}

void RequestReader::receive_table_headers(ByteStream& stream) {
  table_headers_ = allocate_records<TableRequestHeader>(context_, get_header().table_count);
  payload_ = allocate_records<char>(context_, get_header().payload_bytes);
  stream.receive(table_headers_);
  stream.receive(payload_);
  state_ = State::reading_tables;
}

// All tables share one block, as a pool is slow with thousands of blocks.
void RequestReader::receive_rows(ByteStream& stream) {
  constexpr std::int64_t kMaxPaddingBytes = 2 * kSuballocationAlignment;
  const auto tables = get_records<TableRequestHeader>(table_headers_);
  request_ = {get_header(), std::string(get_bytes(payload_))};
  request_.tables.reserve(tables.size());
  Tensor block;
  if (!tables.empty())
    block = row_pool_.allocate_tensor({admitted_bytes_ + kMaxPaddingBytes * std::ssize(tables)},
                                      DType::byte);
  for (const TableRequestHeader& table : tables) {
    const WireFormat format = get_values_format(table);
    const TableRows& rows = request_.tables.emplace_back(
        TableRows{table.table_index, suballocate_tensor(block, {table.row_count}, DType::int64),
                  suballocate_tensor(block, {table.row_count, format.column_count}, format.dtype),
                  table.learning_rate});
    stream.receive(rows.ids);
    stream.receive(rows.values);
  }
  table_headers_ = payload_ = {};
  state_ = State::reading_rows;
}

}  // namespace gradshard::detail
