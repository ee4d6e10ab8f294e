#include "worker/client/lockstep_client.h"

#include <algorithm>

#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail {

void LockstepClient::send_call(PendingCall& call) {
  const gpu::ProfileRange range("gradshard send");
  run_or_abort_cluster([&] {
    has_partial_request_ = true;
    // Workers start at different shards, and a rank's own shard comes last.
    const ClusterTopology& topology = node_.get_topology();
    for (int i = 1; i <= topology.shard_count; ++i) {
      const int shard_index = (node_.get_rank() + i) % topology.shard_count;
      call.send_request(node_.get_context(), node_.get_messenger(), catalog_, shard_index,
                        topology.get_shard_rank(shard_index));
    }
    has_partial_request_ = false;
    node_.get_messenger().poll();  // Sockets gather the request's parts until they are polled.
  });
}

void LockstepClient::overlap_step(PendingCall& step) {
  node_.get_progress_thread()->start_task([this, &step] { complete_round(step); });
}

void LockstepClient::wait_for_replies(PendingCall& call) {
  node_.has_overlapped_step() ? node_.get_progress_thread()->finish_task() : complete_round(call);
}

void LockstepClient::complete_round(PendingCall& call) {
  Messenger& messenger = node_.get_messenger();
  const ClusterTopology& topology = node_.get_topology();
  // An NCCL group starts only here, where its timeout is watched: while it waits for a peer, CUDA
  // calls may block too. A rank with a shard sends in the same group in which its server receives.
  if (LockstepServer* server = node_.get_server()) {
    server->serve_round(kNoTimeout);  // This rank's own request has arrived.
  } else {
    messenger.flush();
  }
  receive_reply_headers(call);
  if (call.reply.status == Status::ok && call.header.operation == Operation::pull) {
    for (int i = 0; i < topology.shard_count; ++i)
      call.receive_rows(messenger, catalog_, i, topology.get_shard_rank(i));
    messenger.flush();
  }
  connect_gpus_for(call);
  // This includes sends, as workers on other ranks may be waiting for this rank's shard.
  wait_until(call, [&] { return messenger.poll_groups() && messenger.is_idle(Channel::reply); });
}

void LockstepClient::receive_reply_headers(PendingCall& call) {
  Messenger& messenger = node_.get_messenger();
  const ClusterTopology& topology = node_.get_topology();
  const Tensor buffer = allocate_records<ReplyHeader>(node_.get_context(), topology.shard_count);
  const auto headers = get_records<ReplyHeader>(buffer);
  for (int i = 0; i < topology.shard_count; ++i)
    messenger.receive(topology.get_shard_rank(i), Channel::reply, buffer.slice(i, i + 1));
  const auto has_received = [&](int shard_index) {
    return !messenger.is_receiving(topology.get_shard_rank(shard_index), Channel::reply);
  };
  const auto receive_payload = [&](int shard_index) {
    const std::int32_t bytes = headers[shard_index].payload_bytes;
    if (bytes == 0) return std::string();
    const Tensor payload = allocate_records<char>(node_.get_context(), bytes);
    messenger.receive(topology.get_shard_rank(shard_index), Channel::reply, payload);
    wait_until(call, [&] { return has_received(shard_index); });
    return std::string(get_bytes(payload));
  };

  // A shard that has failed sends the cause. The others may then never reply.
  int failed_shard = -1;
  wait_until(call, [&] {
    // A pull has a second group to come, and waits once for both.
    if (call.header.operation != Operation::pull) messenger.poll_groups();
    int received_count = 0;
    for (int i = 0; i < topology.shard_count; ++i) {
      if (!has_received(i)) continue;
      ++received_count;
      if (headers[i].status == Status::terminated) failed_shard = i;
    }
    return failed_shard >= 0 || received_count == topology.shard_count;
  });
  if (failed_shard >= 0)
    throw_error<PeerError>("server rank {} has stopped: {}", topology.get_shard_rank(failed_shard),
                           receive_payload(failed_shard));
  for (int i = 0; i < topology.shard_count; ++i) {
    call.add_reply(i, topology.shard_count, {headers[i], receive_payload(i)},
                   [&] { return fmt::format("rank {}", topology.get_shard_rank(i)); });
  }
}

void LockstepClient::wait_until(const PendingCall& call, FunctionRef<bool()> is_done) {
  // Longer than a shard waits, so that a shard can first name the worker that it is missing.
  const Timeout timeout = node_.get_timeout() + std::min(node_.get_timeout() / 4, Timeout(5000));
  Messenger& messenger = node_.get_messenger();
  if (messenger.wait_until(is_done, timeout)) return;
  throw_error<PeerError>("step {}, {}: rank {} waited {} s for server {}", get_step_count() + 1,
                         call.get_description(catalog_), node_.get_rank(), get_seconds(timeout),
                         describe_ranks(messenger.get_pending_peers(Channel::reply)));
}

void LockstepClient::leave_cluster(bool is_graceful) {
  Messenger& messenger = node_.get_messenger();
  const ClusterTopology& topology = node_.get_topology();
  // In the middle of a request, a shard would read the header as rows.
  for (int i = 0; i < topology.shard_count && !has_partial_request_; ++i) {
    messenger.send(topology.get_shard_rank(i), Channel::request,
                   encode_record(node_.get_context(), RequestHeader{Operation::leave}));
  }
  // A shard stays until all workers have left, so that any that calls again gets an error.
  if (is_graceful) node_.serve_shard(node_.get_timeout());
  messenger.wait_for_sends(is_graceful ? node_.get_timeout() : kErrorFlushTimeout);
}

}  // namespace gradshard::detail
