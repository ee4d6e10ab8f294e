#include "comm/job_transport.h"

#include <algorithm>
#include <cstring>

#include "comm/log.h"
#include "comm/nccl/nccl_transport.h"
#include "core/base/throw_error.h"
#include "core/kernels/cuda/runtime.h"

namespace gradshard::detail {

GpuCapabilities get_gpu_capabilities(std::optional<Device> gpu, bool has_cuda_aware_mpi) {
  GpuCapabilities capabilities{.has_gpu = gpu.has_value(),
                               .has_cuda_aware_mpi = has_cuda_aware_mpi};
  if (gpu) capabilities.gpu_uuid = gpu::get_uuid(*gpu);
  return capabilities;
}

GpuRoute JobTransport::connect_gpus(std::optional<Device> gpu) {
  collective_name_ = "creating the first GPU table";
  std::vector<GpuCapabilities> ranks = all_gather(get_gpu_capabilities(gpu, supports_gpu_memory()));
  std::unique_ptr<GroupedTransport> nccl;
  if (is_nccl_candidate(requested_transport_, ranks)) {
    ranks[get_rank()].nccl_version = get_nccl_version();
    ranks = all_gather(ranks[get_rank()]);
    if (choose_gpu_transport(requested_transport_, ranks).transport == GpuTransport::nccl)
      nccl = try_connect_nccl(*gpu, ranks);
  }
  const auto [kind, reason] = choose_gpu_transport(requested_transport_, ranks);
  if (get_rank() == 0)
    log_info(fmt::format("the GPU transport is {}: {}", to_string(kind), reason));
  return {kind, std::move(nccl)};
}

std::unique_ptr<GroupedTransport> JobTransport::try_connect_nccl(
    Device gpu, std::vector<GpuCapabilities>& ranks) {
  if (requested_transport_ == GpuTransport::nccl)
    return make_nccl_transport(*this, gpu, timeout_, timeout_);
  // A rank that fails at once must not time out below, while the others still wait for NCCL.
  constexpr Timeout kMaxConnectTimeout = std::chrono::minutes(1);
  std::unique_ptr<GroupedTransport> nccl;
  try {
    nccl = make_nccl_transport(*this, gpu, std::min(timeout_ / 2, kMaxConnectTimeout), timeout_);
  } catch (const Error& error) {
    if (is_aborted_) throw;
    log_warning(fmt::format("rank {} cannot use NCCL: {}", get_rank(), error.what()));
    ranks[get_rank()].has_nccl_failed = true;
  }
  ranks = all_gather(ranks[get_rank()]);
  if (std::ranges::any_of(ranks, &GpuCapabilities::has_nccl_failed)) return nullptr;
  return nccl;
}

Tensor JobTransport::all_gather_bytes(const void* local_record, int byte_count) {
  Tensor records = Tensor::zeros({get_rank_count(), byte_count}, DType::byte);
  std::memcpy(records[get_rank()].mutable_raw(), local_record, byte_count);
  exchange_records(records);
  return records;
}

void JobTransport::wait_for_all_ranks(FunctionRef<PollResult()> poll_collective) {
  if (poll_until(poll_collective, timeout_)) return;
  abort_transfers();
  throw_error<PeerError>("{} timed out after {} s: not every rank of the communicator joined",
                         collective_name_, get_seconds(timeout_));
}

}  // namespace gradshard::detail
