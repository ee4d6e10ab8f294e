#pragma once

#include <mpi.h>

#include <cstddef>
#include <vector>

#include "comm/job_transport.h"

namespace gradshard::detail {

/// Queries MPI, which must be running, for its CUDA support.
GpuCapabilities get_gpu_capabilities(std::optional<Device> gpu);

/// Point-to-point MPI on a duplicate of the caller's communicator.
class MpiTransport final : public JobTransport {
 public:
  /// Collective. Throws PeerError if not every rank joins within `timeout`, and Error if MPI has
  /// not connected the launcher's tasks.
  MpiTransport(MPI_Comm communicator, Timeout timeout, GpuTransport requested_transport);
  ~MpiTransport() override;

  int get_rank() const override { return rank_; }
  int get_rank_count() const override { return rank_count_; }
  void start_transfer(Transfer transfer) override;
  void poll(FunctionRef<void(const Transfer&)> on_done) override;
  void abort_transfers() override;
  bool supports_gpu_memory() const override { return supports_gpu_memory_; }

  /// Whether this process has lost a peer, after which MPI_Finalize would wait for it forever.
  static bool has_lost_peer();

 private:
  void exchange_records(const Tensor& records) override;
  /// Leaks `buffer` and throws PeerError on a timeout.
  void wait_for_request(MPI_Request request, const Tensor& buffer);

  MPI_Comm communicator_ = MPI_COMM_NULL;
  bool supports_gpu_memory_ = false;
  int rank_ = 0;
  int rank_count_ = 0;

  // One slot for each transfer; a free slot's request is null.
  std::vector<MPI_Request> requests_;
  std::vector<Transfer> transfers_;
  std::vector<int> free_slots_;
  std::vector<int> completed_slots_;
  std::vector<MPI_Status> statuses_;
};

}  // namespace gradshard::detail
