#include "server/lockstep/lockstep_server.h"

#include "core/kernels/cuda/runtime.h"
#include "server/engine/requests.h"
#include "server/protocol/shard_state.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {

LockstepServer::LockstepServer(Context& context, Messenger& messenger,
                               const ClusterTopology& topology, Timeout timeout)
    : context_(context),
      messenger_(messenger),
      worker_count_(topology.worker_count),
      timeout_(timeout),
      executor_(context, {topology.get_shard_index(messenger.get_rank()), topology.shard_count},
                ShardPeers{messenger, topology, timeout}),
      receiver_(executor_.get_engine(), messenger, worker_count_, timeout) {}

bool LockstepServer::serve_round(Timeout first_call_timeout) {
  replied_worker_count_ = 0;
  try {
    if (!receiver_.receive_round(first_call_timeout, executor_.get_step_count() + 1)) return false;
    reply_to_round();
  } catch (const std::exception& error) {
    messenger_.abort_transfers();
    send_replies(Reply::from_error({Status::terminated, error.what()}));
    messenger_.wait_for_sends(kErrorFlushTimeout);
    throw;
  }
  receiver_.clear();
  return true;
}

void LockstepServer::reply_to_round() {
  const gpu::ProfileRange range("gradshard serve");
  const std::span<const Request> requests = receiver_.get_requests();
  const Request& first = requests.front();
  Reply reply = check_collective_call(executor_.get_engine(), requests);
  const bool is_collective_call = reply.is_ok();
  if (is_collective_call) {
    if (first.header.operation == Operation::pull)
      return first.header.flags.selects_optimizer_state ? reply_to_state_pulls() : reply_to_pulls();
    reply = executor_.execute_round(requests, [this] { wait_for_groups(); });
  }
  send_replies(reply);

  if (!is_collective_call || first.header.operation != Operation::create_table) return;
  // Even if this shard could not create the table, as the other ranks do not know that.
  const Device device =
      parse_table_options(parse_json<CreateTableRequest>(first.payload).spec).device;
  if (device.is_cuda()) messenger_.connect_gpus(device);
}

// A GPU gathers everything in one launch. The CPU gathers one chunk at a time, so that the worker
// receives it, still cached, while the next is gathered.
void LockstepServer::reply_to_pulls() {
  ShardEngine& engine = executor_.get_engine();
  auto gpu_lookups = context_.make_vector<TableLookup>();
  for (const TableRows& rows : receiver_.get_table_buffers()) {
    if (rows.values.device().is_cuda())
      gpu_lookups.push_back({rows.table_index, rows.ids, rows.values});
  }
  engine.read_rows(gpu_lookups);

  for (int rank = 0; rank < worker_count_; ++rank) {
    send_reply_header(rank, {});
    for (const TableRows& rows : receiver_.get_requests()[rank].tables) {
      if (rows.values.device().is_cuda()) {
        messenger_.send(rank, Channel::reply, rows.values, rows.values.device());
        continue;
      }
      messenger_.send_chunked(rank, Channel::reply, rows.values, [&](auto begin, auto end) {
        const TableLookup chunk{rows.table_index, rows.ids.slice(begin, end),
                                rows.values.slice(begin, end)};
        engine.read_rows({&chunk, 1});
      });
    }
  }
}

void LockstepServer::reply_to_state_pulls() {
  wait_for_groups();
  for (const TableRows& rows : receiver_.get_table_buffers())
    executor_.get_engine()
        .get_table(rows.table_index)
        .read_optimizer_state(context_, rows.ids, rows.values);
  for (int rank = 0; rank < worker_count_; ++rank) {
    send_reply_header(rank, {});
    for (const TableRows& rows : receiver_.get_requests()[rank].tables)
      messenger_.send(rank, Channel::reply, rows.values, rows.values.device());
  }
}

void LockstepServer::send_reply_header(int rank, const ReplyHeader& header) {
  replied_worker_count_ = rank + 1;
  messenger_.send(rank, Channel::reply, encode_record(context_, header));
}

void LockstepServer::send_replies(const Reply& reply) {
  std::optional<Tensor> payload;  // One copy for all workers.
  if (!reply.payload.empty()) payload = encode_bytes(context_, reply.payload);
  for (int rank = replied_worker_count_; rank < worker_count_; ++rank) {
    const bool has_payload =
        payload && !(reply.is_ok() && receiver_.get_requests()[rank].header.flags.skips_result);
    send_reply_header(rank, has_payload ? reply.get_encoded_header() : reply.header);
    if (has_payload) messenger_.send(rank, Channel::reply, *payload);
  }
}

void LockstepServer::flush_replies() {
  try {
    messenger_.flush();
    wait_for_groups();
  } catch (const std::exception&) {
    messenger_.abort_transfers();
    throw;
  }
}

void LockstepServer::wait_for_groups() {
  if (messenger_.wait_until([this] { return messenger_.poll_groups(); }, timeout_)) return;
  throw_error<PeerError>("step {}: the server on rank {} waited {} s for an NCCL transfer with {}",
                         executor_.get_step_count() + 1, messenger_.get_rank(),
                         get_seconds(timeout_), describe_ranks(messenger_.get_group_peers()));
}

}  // namespace gradshard::detail
