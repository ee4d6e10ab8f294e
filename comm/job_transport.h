#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "comm/gpu_choice.h"
#include "comm/polling.h"
#include "comm/transport.h"

namespace gradshard::detail {

/// Omits the NCCL fields, because NCCL is loaded only if it can be selected.
GpuCapabilities get_gpu_capabilities(std::optional<Device> gpu, bool has_cuda_aware_mpi);

/// A transport between the processes of a job. Its `all_gather` selects and sets up the transport
/// of their GPUs.
class JobTransport : public Transport {
 public:
  GpuRoute connect_gpus(std::optional<Device> gpu) final;
  void abort_transfers() override { is_aborted_ = true; }

  /// Collective. Returns every rank's `local_record`, in rank order. Throws PeerError on a timeout.
  template <class Record>
  std::vector<Record> all_gather(const Record& local_record) {
    const Tensor gathered = all_gather_bytes(&local_record, sizeof local_record);
    const auto* records = static_cast<const Record*>(gathered.raw());
    return {records, records + get_rank_count()};
  }

 protected:
  /// `factory_name` is the function that creates the cluster, for the error of a timeout.
  JobTransport(const char* factory_name, Timeout timeout, GpuTransport requested_transport)
      : collective_name_(factory_name),
        timeout_(timeout),
        requested_transport_(requested_transport) {}

  /// Polls a collective operation. On a timeout it aborts all transfers and throws PeerError.
  void wait_for_all_ranks(FunctionRef<PollResult()> poll_collective);
  bool is_aborted() const { return is_aborted_; }

 private:
  /// Collective. `records` has a row for each rank. Sends this rank's, and fills in the others.
  virtual void exchange_records(const Tensor& records) = 0;

  Tensor all_gather_bytes(const void* local_record, int byte_count);
  /// Collective. Returns null, and marks the failed `ranks`, unless NCCL connects all of them.
  std::unique_ptr<GroupedTransport> try_connect_nccl(Device gpu,
                                                     std::vector<GpuCapabilities>& ranks);

  const char* collective_name_;
  Timeout timeout_;
  GpuTransport requested_transport_;
  bool is_aborted_ = false;
};

}  // namespace gradshard::detail
