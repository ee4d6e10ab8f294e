#include "worker/client/local_client.h"

#include "server/engine/requests.h"

namespace gradshard::detail {

LocalClient::LocalClient(Node& node, Catalog& catalog) : RoundClient(node, catalog) {
  executor_.emplace(node.get_context(), ShardEngineOptions{}, std::nullopt);
}

void LocalClient::wait_for_replies(PendingCall& call) {
  if (call.header.operation == Operation::pull) {
    for (const ShardedRows& rows : call.tables) {
      if (call.header.flags.selects_optimizer_state) {
        executor_->get_engine()
            .get_table(rows.table_index)
            .read_optimizer_state(node_.get_context(), rows.ids, rows.values);
      } else {
        pull_rows(rows);
      }
    }
    return;
  }
  Request request{call.header, call.payload};
  for (const ShardedRows& rows : call.tables)
    request.tables.push_back({rows.table_index, rows.ids, rows.values, rows.learning_rate});
  Reply reply = check_collective_call(executor_->get_engine(), {&request, 1});
  if (reply.is_ok()) reply = executor_->execute_round({&request, 1}, [] {});
  call.add_reply(0, 1, std::move(reply), [] { return std::string(); });
  connect_gpus_for(call);
}

// From a host table to a GPU, each chunk is copied from pinned memory while the next is gathered.
void LocalClient::pull_rows(const ShardedRows& rows) {
  ShardEngine& engine = executor_->get_engine();
  const Tensor& output = rows.values;
  if (output.numel() == 0) return;
  if (output.device().is_cpu() || engine.get_table(rows.table_index).get_device().is_cuda())
    return engine.pull_rows(rows.table_index, rows.ids, output);

  Context& context = node_.get_context();
  Backend& gpu = context.get_backend(output.device());
  const Tensor ids = context.make_contiguous(rows.ids, Device::cpu());
  const Tensor pinned = gpu.get_pinned_pool().allocate_tensor(output.shape(), output.dtype());
  const std::int64_t rows_per_chunk =
      get_rows_per_chunk(node_.get_messenger().get_chunk_bytes(), 4 * output.size(1));
  for (std::int64_t first = 0; first < ids.numel(); first += rows_per_chunk) {
    const std::int64_t end = std::min(first + rows_per_chunk, ids.numel());
    const Tensor chunk = pinned.slice(first, end);
    engine.pull_rows(rows.table_index, ids.slice(first, end), chunk);
    gpu.copy_bytes(chunk.raw(), output.slice(first, end).mutable_raw(), chunk.bytes());
  }
  gpu.wait_for_host_reads(pinned.raw());
}

}  // namespace gradshard::detail
