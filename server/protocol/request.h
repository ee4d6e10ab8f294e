#pragma once

#include <gradshard/table_options.h>

#include <optional>
#include <string>
#include <vector>

#include "core/base/function_ref.h"
#include "server/protocol/encoding.h"
#include "server/protocol/operation.h"

// A request is a RequestHeader, its TableRequestHeaders, its payload, and each table's ids and
// values. docs/protocol.md defines the bytes.

namespace gradshard::detail {

inline constexpr std::int64_t kMaxTableCount = 1 << 16;
inline constexpr std::int64_t kMaxPayloadBytes = 64 << 20;
inline constexpr std::int64_t kMaxTableStepCount = INT64_MAX / 2;
/// A key's idle step count and its admission count.
inline constexpr std::int64_t kKeyCounterCount = 2;

struct RequestFlags {
  /// A transaction that needs no `commit` request.
  bool is_auto_commit : 1 = false;
  /// A `step` that divides the sum of the workers' gradients by their number.
  bool use_mean_reduction : 1 = false;
  /// A `step` with `StepOptions::raise_flag`.
  bool user_flag : 1 = false;
  /// A round of an `assign` or of an operation on keys, whose worker will send another.
  bool has_more_rows : 1 = false;
  /// A `create_table` that only checks whether the table could be created.
  bool is_dry_run : 1 = false;
  /// A `step` that a load has overtaken, so that it does not count. Only a shard sets it.
  bool is_superseded : 1 = false;
  /// An `all_gather` whose worker does not need the payloads, so that its reply has none.
  bool skips_result : 1 = false;
  /// A `pull` or `assign` of the rows' optimizer state, instead of their weights.
  bool selects_optimizer_state : 1 = false;
  /// A round of an `assign` in which this worker sends no rows to any shard.
  bool is_empty_round : 1 = false;
  /// An open transaction whose worker has been replaced. Only a shard sets it.
  bool is_inherited : 1 = false;
  std::uint16_t reserved : 6 = 0;
};

struct RequestHeader {
  Operation operation = Operation::leave;
  std::uint8_t reserved = 0;
  RequestFlags flags = {};
  // Encoding sets these two.
  std::int32_t table_count = 0;
  std::int32_t payload_bytes = 0;
  /// A `step` multiplies the sum of the workers' gradients by this.
  float gradient_scale = 1;
  /// In a session, each worker numbers its transactions from 1.
  std::int64_t transaction_id = 0;
};

struct TableRequestHeader {
  std::int32_t table_index = 0;
  std::int32_t row_count = 0;
  double learning_rate = 0;  ///< For a `step`.
};

/// One table's part of a request.
struct TableRows {
  int table_index = 0;
  Tensor ids = {};     ///< Int64, distinct, and in a plan's order.
  Tensor values = {};  ///< A row for each id. A `pull` sends none.
  double learning_rate = 0;
};

struct Request {
  RequestHeader header = {};
  std::string payload = {};
  std::vector<TableRows> tables = {};
};

/// The payload of a request with tables is empty, or one i64 for each table. For a `step` that is
/// `TableUpdate::rejected_step_count`. For an `assign` or `reserve_keys` it is the number of rows
/// in all of the worker's rounds, for `compute_norms` a NormOrder, and for `set_step_count` that
/// count.
std::string encode_table_parameters(std::span<const std::int64_t> parameters);
/// Returns 0 if `payload` is empty.
std::int64_t get_table_parameter(std::string_view payload, std::size_t position);
/// The payload of a `step` may continue with a second i64 for each table, for `TableUpdate::beta1`.
std::int64_t encode_beta1(std::optional<double> beta1);
std::optional<double> get_step_beta1(const Request& step, std::size_t position);
/// Removes tables from `request`, with their parts of its payload.
void erase_tables(Request& request, FunctionRef<bool(const TableRows&)> is_erased);

/// The tensors that a transport or a log takes, in order. They share the request's rows.
PooledVector<Tensor> encode_request(Context& context, const Request& request);
std::int64_t get_encoded_bytes(const Request& request);

/// How a table's rows are sent: for a `pull` as the table stores them, in four-byte words;
/// gradients in the table's wire type; and all else in four-byte values. Some operations have only
/// ids.
struct WireFormat {
  std::int64_t get_row_bytes() const { return column_count * size_of(dtype); }
  std::int64_t get_row_and_id_bytes() const { return 8 + get_row_bytes(); }

  std::int64_t column_count;
  DType dtype;
};

WireFormat get_wire_format(const TableOptions& table, const RequestHeader& header);
inline WireFormat get_wire_format(const TableOptions& table, Operation operation) {
  return get_wire_format(table, RequestHeader{operation});
}

/// The number of optimizer state values in a row: its moments, and then its accumulator.
std::int64_t get_optimizer_state_dim(const TableOptions& table);

}  // namespace gradshard::detail
