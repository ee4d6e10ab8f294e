#include "server/protocol/request.h"

#include <bit>

#include "core/embedding/optimizer_update.h"

namespace gradshard::detail {

static_assert(std::endian::native == std::endian::little);
static_assert(sizeof(RequestHeader) == 24 && sizeof(TableRequestHeader) == 16);

std::string encode_table_parameters(std::span<const std::int64_t> parameters) {
  return {reinterpret_cast<const char*>(parameters.data()), parameters.size_bytes()};
}

std::int64_t get_table_parameter(std::string_view payload, std::size_t position) {
  std::int64_t parameter = 0;
  if (!payload.empty())
    payload.copy(reinterpret_cast<char*>(&parameter), sizeof parameter,
                 position * sizeof parameter);
  return parameter;
}

std::int64_t encode_beta1(std::optional<double> beta1) {
  return beta1 ? std::bit_cast<std::int64_t>(*beta1) : -1;
}

std::optional<double> get_step_beta1(const Request& step, std::size_t position) {
  if (step.payload.size() <= sizeof(std::int64_t) * step.tables.size()) return std::nullopt;
  const std::int64_t bits = get_table_parameter(step.payload, step.tables.size() + position);
  return bits == encode_beta1({}) ? std::nullopt : std::optional(std::bit_cast<double>(bits));
}

void erase_tables(Request& request, FunctionRef<bool(const TableRows&)> is_erased) {
  std::vector<std::int64_t> parameters;
  for (std::size_t i = 0; i < request.payload.size() / sizeof(std::int64_t); ++i) {
    if (!is_erased(request.tables[i % request.tables.size()]))
      parameters.push_back(get_table_parameter(request.payload, i));
  }
  request.payload = encode_table_parameters(parameters);
  std::erase_if(request.tables, is_erased);
}

PooledVector<Tensor> encode_request(Context& context, const Request& request) {
  RequestHeader header = request.header;
  header.table_count = static_cast<std::int32_t>(request.tables.size());
  header.payload_bytes = static_cast<std::int32_t>(request.payload.size());
  auto table_headers = context.make_vector<TableRequestHeader>();
  for (const TableRows& rows : request.tables) {
    table_headers.push_back(
        {rows.table_index, static_cast<std::int32_t>(rows.ids.numel()), rows.learning_rate});
  }
  auto parts = context.make_vector<Tensor>();
  parts = {encode_record(context, header),
           encode_records<TableRequestHeader>(context, table_headers),
           encode_bytes(context, request.payload)};
  for (const TableRows& rows : request.tables) parts.insert(parts.end(), {rows.ids, rows.values});
  return parts;
}

std::int64_t get_encoded_bytes(const Request& request) {
  std::int64_t bytes = sizeof(RequestHeader) + request.payload.size();
  for (const TableRows& rows : request.tables)
    bytes += sizeof(TableRequestHeader) + rows.ids.bytes() + rows.values.bytes();
  return bytes;
}

WireFormat get_wire_format(const TableOptions& table, const RequestHeader& header) {
  const bool selects_state = header.flags.selects_optimizer_state;
  switch (header.operation) {
    case Operation::pull:
      return {selects_state ? get_optimizer_state_dim(table)
                            : get_weight_word_count(table.dtype, table.dim),
              DType::float32};
    case Operation::assign:
      return {selects_state ? get_optimizer_state_dim(table) : table.dim, DType::float32};
    case Operation::step:
    case Operation::compute_norms:
      return {table.dim, table.wire};
    case Operation::assign_key_counters:
      return {kKeyCounterCount, DType::float32};
    default:
      return {0, DType::float32};
  }
}

std::int64_t get_optimizer_state_dim(const TableOptions& table) {
  const auto kind = static_cast<OptimizerKind>(table.optimizer.index());
  return kind == OptimizerKind::rowwise_adagrad ? 1 : get_moment_count(kind) * table.dim;
}

}  // namespace gradshard::detail
