#pragma once

#include <nccl.h>

#include <future>
#include <memory>
#include <span>

#include "comm/polling.h"
#include "comm/transport.h"

namespace gradshard::detail {

/// Throws PeerError if NCCL cannot create one.
ncclUniqueId create_nccl_id();

/// A non-blocking NCCL communicator on the current GPU, with a dedicated stream. Its methods throw
/// PeerError if NCCL fails.
///
/// A group that waits for a lost peer also blocks some CUDA calls, such as an allocation, and the
/// caller cannot check its own timeout meanwhile. So a watchdog thread aborts a group that has not
/// finished within `abort_timeout`.
class NcclCommunicator {
 public:
  NcclCommunicator(Device gpu, const ncclUniqueId& id, int rank, int rank_count,
                   Timeout abort_timeout);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  ~NcclCommunicator();

  Stream get_stream() const;
  /// Whether NCCL is still connecting, or has not put the last group on the stream yet.
  bool is_busy() const;
  /// Requires `!is_busy()`. Holds the transfers' memory until `release_groups`.
  void launch_group(std::span<const Transfer> transfers);
  /// Requires that every group has completed.
  void release_groups();
  /// Starts to abort all groups. No other method may be called afterwards.
  void abort();

 private:
  struct State;

  static void run_watchdog(State& state);

  std::shared_ptr<State> state_;  // Shared with the watchdog, which may outlive this object.
  Timeout abort_timeout_;
  std::future<void> watchdog_exit_;
};

}  // namespace gradshard::detail
