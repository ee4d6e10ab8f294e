#pragma once

#include <gradshard/gpu_transport.h>
#include <gradshard/tensor.h>

#include <cstdint>
#include <memory>
#include <optional>

#include "core/base/function_ref.h"

namespace gradshard::detail {

/// Messages between two ranks are ordered within a channel, but not across channels.
enum class Channel : std::uint8_t { request, reply, between_shards };
inline constexpr int kChannelCount = 3;

enum class Direction : std::uint8_t { send, receive };

/// One side of one message. The two sides must agree on its size, which is never zero.
struct Transfer {
  Direction direction = Direction::send;
  Channel channel = Channel::request;
  int peer = 0;
  Tensor data;  ///< Contiguous. The transport holds it until the transfer is done.
  /// If `data` is a staging buffer, the tensor that the caller copies it to after the receive.
  std::optional<Tensor> destination = {};
};

class GroupedTransport;

/// The transport that the ranks have selected for the rows of GPU tables.
struct GpuRoute {
  GpuTransport kind = GpuTransport::pinned;
  std::unique_ptr<GroupedTransport> transport = {};  ///< Null if the main one carries them.
};

/// Delivers bytes between the ranks of a cluster, a rank to itself included. Transfers never block.
class Transport {
 public:
  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  /// Safe while transfers are pending.
  virtual ~Transport() = default;

  virtual int get_rank() const = 0;
  virtual int get_rank_count() const = 0;

  virtual void start_transfer(Transfer transfer) = 0;
  /// Makes progress, and calls `on_done` once for each completed transfer. Throws PeerError.
  virtual void poll(FunctionRef<void(const Transfer&)> on_done) = 0;
  /// Blocks briefly, or until `poll` may make progress. Returns false at once if unsupported.
  virtual bool wait_for_event() { return false; }
  /// Call it when a peer is lost, so that no later operation waits for that peer.
  virtual void abort_transfers() {}

  virtual bool supports_gpu_memory() const { return false; }
  /// Collective, and the only blocking call. `gpu` is this rank's GPU, if it has one.
  virtual GpuRoute connect_gpus(std::optional<Device> gpu);
};

/// A transport with NCCL's semantics. It ignores channels. Transfers are queued until `flush`, and
/// then run as one group, which completes when peers have matched all its transfers. Groups run in
/// order, so a rank that both sends and receives in a round must do so in one group.
///
/// `poll` reports a transfer once it is ordered before later work on the stream given to `flush`.
/// So the host can queue the kernels that use the data without waiting for it.
class GroupedTransport : public Transport {
 public:
  /// The device that a transfer's `data` must be on.
  virtual Device get_device() const = 0;
  /// The group runs after the work that is on `stream` now.
  virtual void flush(Stream stream) = 0;
  /// Whether all transfers have completed, along with the work that was on their stream at the
  /// first call after `poll` reported the last transfer. Throws PeerError.
  virtual bool poll_completion() = 0;
};

inline GpuRoute Transport::connect_gpus(std::optional<Device> /*gpu*/) { return {}; }

}  // namespace gradshard::detail
