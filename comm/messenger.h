#pragma once

#include <gradshard/tensor.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/polling.h"
#include "comm/transport.h"
#include "core/tensor/context.h"

namespace gradshard::detail {

inline std::int64_t get_rows_per_chunk(std::int64_t chunk_bytes, std::int64_t row_bytes) {
  return std::max<std::int64_t>(1, chunk_bytes / row_bytes);
}

/// Transfers tensors on any device over a transport, and waits for them with timeouts.
///
/// A tensor is sent in chunks of complete rows, which keeps MPI's counts small and overlaps
/// computing, copying and sending. Memory that the transport does not support goes through a
/// staging buffer.
class Messenger {
 public:
  /// The traffic between this rank and one peer.
  struct Peer {
    std::int64_t bytes_sent = 0;
    std::int64_t bytes_received = 0;
    std::array<int, kChannelCount> pending_send_counts{};
    std::array<int, kChannelCount> pending_receive_counts{};
    bool is_in_pending_group = false;
  };

  Messenger(Context& context, std::unique_ptr<Transport> transport, std::int64_t chunk_bytes,
            std::function<bool()> is_interrupted = {});

  int get_rank() const { return transport_->get_rank(); }
  int get_rank_count() const { return transport_->get_rank_count(); }
  std::int64_t get_chunk_bytes() const { return chunk_bytes_; }
  const Peer& get_peer(int rank) const { return peers_[rank]; }

  /// The first call is collective over all ranks; later calls do nothing. This rank uses `gpu` if
  /// its context has no GPU yet.
  void connect_gpus(Device gpu);
  /// Automatic until the GPUs are connected.
  GpuTransport get_gpu_transport() const { return route_.kind; }
  /// Whether some transfers wait for `flush`. See GroupedTransport.
  bool has_groups() const { return route_.transport != nullptr; }

  // `tensor` must be contiguous, own its memory, and have the same shape and dtype on both sides.
  // For a table's ids and rows, both sides pass `table_device`, which selects the route.
  void send(int peer, Channel channel, const Tensor& tensor,
            std::optional<Device> table_device = {});
  void receive(int peer, Channel channel, const Tensor& tensor,
               std::optional<Device> table_device = {});
  void flush();
  /// A grouped transfer is reported as done once it is ordered before later work on the stream.
  /// Returns whether all grouped transfers, and the work queued behind them, have completed. Until
  /// then a lost peer blocks the stream, so poll this under a timeout before an API call returns.
  bool poll_groups();
  /// Returns all peers of the pending groups, because a group completes atomically.
  std::vector<int> get_group_peers() const;
  /// Like `send` for a table on the host, but calls `fill_rows` just before it sends each chunk.
  void send_chunked(int peer, Channel channel, const Tensor& tensor,
                    FunctionRef<void(std::int64_t begin, std::int64_t end)> fill_rows);

  bool is_receiving(int peer, Channel channel) const {
    return peers_[peer].pending_receive_counts[static_cast<int>(channel)] > 0;
  }
  bool is_sending(int peer, Channel channel) const {
    return peers_[peer].pending_send_counts[static_cast<int>(channel)] > 0;
  }
  /// Whether no transfer is pending on `channel`.
  bool is_idle(Channel channel) const;
  /// Returns the first non-empty set of peers: with pending receives, with pending sends, or in a
  /// pending group.
  std::vector<int> get_pending_peers(Channel channel) const;

  // Each returns false if `timeout` expires first, and throws PeerError if it is interrupted.
  bool wait_until(FunctionRef<bool()> is_done, Timeout timeout);
  bool wait_for_receives(Channel channel, Timeout timeout);
  bool wait_for_sends(Timeout timeout);

  /// Returns whether a transfer completed.
  bool poll();
  void abort_transfers();

 private:
  std::int64_t get_chunk_row_count(const Tensor& tensor) const;
  bool is_grouped(std::optional<Device> table_device) const;
  bool has_pending_group() const;
  void start_transfer(Transfer transfer, std::optional<Device> table_device);
  void start_chunked_transfer(const Transfer& transfer);
  void stage_transfer(Transfer& transfer, const Tensor& staging_buffer);
  int& get_pending_count(const Transfer& transfer);
  void complete_transfer(const Transfer& transfer);

  Context& context_;
  std::unique_ptr<Transport> transport_;
  GpuRoute route_{GpuTransport::automatic};
  std::int64_t chunk_bytes_;
  std::function<bool()> is_interrupted_;
  std::vector<Peer> peers_;
  std::vector<Transfer> staged_group_receives_;  // Copied to the host on completion.
  std::vector<Tensor> buffers_being_copied_;     // The GPU may still be reading these.
};

}  // namespace gradshard::detail
