#include "worker/training/assign.h"

#include <algorithm>

#include "server/storage/weight_range.h"
#include "worker/training/input_checks.h"

namespace gradshard::detail {
namespace {

struct AssignInput {
  std::int64_t row_count = 0;
  std::optional<Tensor> ids = {};  ///< Flat, on the device of `values`. By default 0, 1, 2, ...
  Tensor values = {};              ///< A matrix of any weight type.
};

constexpr std::int64_t kMaxAssignChunkBytes = 4 << 20;

void check_weights_fit_dtype(Context& context, const TableOptions& options, const Tensor& weights) {
  if (!can_overflow(weights.dtype(), options.dtype)) return;
  const std::int64_t row_bytes = options.dim * size_of(weights.dtype());
  const std::int64_t rows_per_chunk = get_rows_per_chunk(kMaxAssignChunkBytes, row_bytes);
  for (std::int64_t begin = 0; begin < weights.size(0); begin += rows_per_chunk) {
    const std::int64_t end = std::min(begin + rows_per_chunk, weights.size(0));
    const Tensor chunk = context.make_contiguous(weights.slice(begin, end), Device::cpu());
    const auto* rows = static_cast<const std::byte*>(chunk.raw());
    for (std::int64_t i = begin; i < end; ++i)
      check_weight_range(options, rows + (i - begin) * row_bytes, chunk.dtype(), "row", i);
  }
}

/// Returns the bits of `counters` as float32, which is how requests carry them.
Tensor validate_key_counters(Context& context, const CatalogEntry& table, const Tensor& counters,
                             std::int64_t key_count) {
  const Shape shape{key_count, kKeyCounterCount};
  if (key_count == 0 && counters.numel() == 0) return {};
  if (counters.dtype() != DType::int32 || counters.shape() != shape)
    throw_table_error(
        table,
        fmt::format("counters must be int32 with shape {}, not {} with shape {}", to_string(shape),
                    to_string(counters.dtype()), to_string(counters.shape())));
  const Tensor host = context.make_contiguous(counters, Device::cpu());
  for (const std::int32_t count : std::span(host.data<std::int32_t>(), host.numel())) {
    if (count < 0 || count > kMaxHashedStepCount)
      throw_table_error(
          table, fmt::format("counters must be from 0 to {}, not {}", kMaxHashedStepCount, count));
  }
  return {host.raw(), DType::float32, shape, Device::cpu(), host.owner(), false};
}

/// Returns `values` as a matrix with `row_count` rows.
Tensor validate_assigned_values(Context& context, const RequestHeader& header,
                                const CatalogEntry& table, const Tensor& values,
                                std::int64_t row_count) {
  if (header.operation == Operation::erase_keys) return {};
  if (header.operation == Operation::assign_key_counters)
    return validate_key_counters(context, table, values, row_count);
  const bool is_state = header.flags.selects_optimizer_state;
  const std::int64_t column_count = get_wire_format(table.options, header).column_count;
  check_matrix(table, is_state ? "state" : "weights", values, row_count, column_count);
  Tensor matrix = reshape_to_matrix(context, values, column_count);
  if (!is_state) check_weights_fit_dtype(context, table.options, matrix);
  return matrix;
}

AssignInput validate_assign(const TrainingContext& worker, const RequestHeader& header,
                            int table_index, const std::optional<Tensor>& ids,
                            const Tensor& values) {
  Context& context = worker.context;
  const CatalogEntry& table = worker.catalog.get_entry(table_index);
  const TableOptions& options = table.options;
  worker.planner.throw_deferred_gpu_error();
  if (!ids && options.hashed) throw_table_error(table, "assigning to a hashed table requires keys");
  AssignInput input{values.numel() > 0 ? options.rows : 0};
  if (ids) input.row_count = ids->numel();
  input.values = validate_assigned_values(context, header, table, values, input.row_count);
  // A round has at least one row, and must not be rejected after other rounds.
  const std::int64_t min_request_bytes = sizeof(RequestHeader) + sizeof(TableRequestHeader) +
                                         sizeof(std::int64_t) +
                                         get_wire_format(options, header).get_row_and_id_bytes();
  if (const std::int64_t max_bytes = worker.queue.get_client().get_max_request_bytes();
      input.row_count > 0 && min_request_bytes > max_bytes)
    throw_table_error(
        table, fmt::format(
                   "assigning a row requires a request of {} bytes, but a shard accepts at most {}",
                   min_request_bytes, max_bytes));
  if (!ids) return input;

  check_ids(table, *ids);
  const Device device = input.values.device();
  input.ids = context.make_contiguous(*ids, device).reshape({input.row_count});
  if (options.hashed) return input;
  // All ids are checked before the first chunk is sent.
  const Axes shape{options.rows};
  Backend& backend = context.get_backend(device);
  backend.for_each_element(FlattenIndices{make_index_array(*input.ids), input.row_count, 1, shape,
                                          nullptr, backend.get_invalid_index(), table_index},
                           input.row_count, 1);
  worker.planner.throw_if_invalid_id(context, device);
  return input;
}

/// The distinct rows from `begin` up to `end`, each with the values of its last occurrence if
/// `format` has any.
ShardedRows deduplicate_chunk(const TrainingContext& worker, WireFormat format, int table_index,
                              const AssignInput& input, std::int64_t begin, std::int64_t end) {
  Context& context = worker.context;
  const Device device = input.values.device();
  Backend& backend = context.get_backend(device);
  const Tensor ids = input.ids ? input.ids->slice(begin, end)
                               : context.allocate_tensor({end - begin}, DType::int64, device);
  if (!input.ids)
    backend.for_each_element(FillSequence{begin, ids.mutable_data<std::int64_t>()}, end - begin, 1);
  const PlanInput plan_input = worker.planner.make_input(table_index, ids);
  const RowPlan plan = make_plans(context, {&plan_input, 1}, device, RowCountMode::on_host).front();
  const std::int64_t count = plan.rows.numel();
  if (format.column_count == 0)
    return {table_index, plan.rows, context.allocate_tensor({count, 0}, DType::float32, device),
            plan.bounds};

  const Tensor positions = context.allocate_tensor({count}, DType::int64, device);
  backend.for_each_element(
      FindLastOccurrences{plan.segments, positions.mutable_data<std::int64_t>()}, count, 1);
  const Tensor chunk = context.make_contiguous(
      context.convert_dtype(input.values.slice(begin, end), DType::float32), device);
  const Tensor values = context.allocate_tensor({count, chunk.size(1)}, DType::float32, device);
  const GatherKernelArgs args = make_gather_args(make_index_array(positions), chunk, values);
  backend.gather_rows({&args, 1});
  return {table_index, plan.rows, values, plan.bounds};
}

// The rows are sent in chunks, so that assigning a table takes little more memory than the table.
// Workers send one after another, so that the last worker's values remain.
void run_rounds(const TrainingContext& worker, const RequestHeader& header, int rank_in_call,
                int table_index, const AssignInput& input) {
  RequestQueue& queue = worker.queue;
  const TableOptions& options = worker.catalog.get_options(table_index);
  const std::int64_t chunk_bytes =
      std::min(kMaxAssignChunkBytes, queue.get_client().get_max_request_bytes() / 2);
  const WireFormat format = get_wire_format(options, header);
  const std::int64_t rows_per_chunk = get_rows_per_chunk(chunk_bytes, format.get_row_bytes() + 32);
  // More rows than a dense table has can only repeat ids.
  const std::int64_t row_count =
      options.hashed ? input.row_count : std::min(input.row_count, options.rows);
  std::int64_t end = 0;
  for (int sender = 0; sender >= 0;) {
    const std::int64_t begin = end;
    if (sender == rank_in_call) end = std::min(begin + rows_per_chunk, input.row_count);
    const auto call = queue.create_call(header.operation);
    call->header.flags = header.flags;
    call->header.flags.has_more_rows = end < input.row_count;
    call->header.flags.is_empty_round = begin == end;
    call->payload = encode_table_parameters({&row_count, 1});
    call->tables.push_back(begin < end
                               ? deduplicate_chunk(worker, format, table_index, input, begin, end)
                               : queue.make_empty_rows(table_index));
    queue.start_call(call);
    queue.finish_call(*call);
    sender = call->reply.next_assign_worker;
  }
}

}  // namespace

void assign_rows(const TrainingContext& worker, const RequestHeader& header, int rank_in_call,
                 int table_index, const std::optional<Tensor>& ids, const Tensor& values) {
  constexpr RequestHeader kReservation{Operation::reserve_keys};
  worker.queue.get_client().check_can_write(get_traits(header.operation).name);
  AssignInput input;
  // A worker whose input is rejected must still take part in the call.
  const Expected<> validation =
      capture_error([&] { input = validate_assign(worker, header, table_index, ids, values); });
  const bool adds_rows = header.operation == Operation::assign &&
                         worker.catalog.get_options(table_index).hashed.has_value();
  const Expected<> result = capture_error([&] {
    // All workers' keys are reserved on all shards before the first is written.
    if (adds_rows) run_rounds(worker, kReservation, rank_in_call, table_index, input);
    run_rounds(worker, header, rank_in_call, table_index, input);
  });
  if (!result) {
    // A shard's lack of memory or disk space rejects the call on all workers.
    const Status status = result.error().status;
    if (adds_rows && (status == Status::out_of_memory || status == Status::data_directory_error))
      run_rounds(worker, kReservation, rank_in_call, table_index, {});
    throw_status_error(result.error());
  }
  if (!validation) throw_status_error(validation.error());
}

}  // namespace gradshard::detail
