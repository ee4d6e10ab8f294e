#include "comm/gpu_choice.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <ranges>
#include <string_view>

#include "core/base/throw_error.h"

namespace gradshard {
namespace {

constexpr std::array<std::string_view, 4> kTransportNames{"automatic", "nccl", "cuda_aware_mpi",
                                                          "pinned"};

}  // namespace

std::string to_string(GpuTransport transport) {
  return std::string(kTransportNames.at(static_cast<std::size_t>(transport)));
}

namespace detail {
namespace {

/// Returns an empty string if all `ranks` support `transport`.
std::string find_unsupported_reason(GpuTransport transport,
                                    std::span<const GpuCapabilities> ranks) {
  for (const auto [rank, capabilities] : std::views::enumerate(ranks)) {
    if (transport == GpuTransport::cuda_aware_mpi && !capabilities.has_cuda_aware_mpi) {
      return fmt::format("rank {} has no CUDA-aware MPI", rank);
    }
    if (transport != GpuTransport::nccl) continue;
    if (!capabilities.has_gpu) return fmt::format("rank {} has no GPU", rank);
  }
  return {};
}

/// Returns an empty string if the ranks' libraries can form a communicator.
std::string find_nccl_error(std::span<const GpuCapabilities> ranks) {
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const int version = ranks[rank].nccl_version;
    if (version == 0) return fmt::format("rank {} has no NCCL", rank);
    if (version != ranks[0].nccl_version) {
      return fmt::format("NCCL's version is {} on rank 0 and {} on rank {}",
                         format_nccl_version(ranks[0].nccl_version), format_nccl_version(version),
                         rank);
    }
    if (ranks[rank].has_nccl_failed) return fmt::format("NCCL failed to connect on rank {}", rank);
  }
  return {};
}

std::string find_shared_gpu_reason(std::span<const GpuCapabilities> ranks) {
  std::map<decltype(GpuCapabilities::gpu_uuid), std::size_t> rank_by_gpu;
  for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
    const auto [first, is_new] = rank_by_gpu.emplace(ranks[rank].gpu_uuid, rank);
    if (!is_new) return fmt::format("ranks {} and {} share a GPU", first->second, rank);
  }
  return {};
}

}  // namespace

GpuTransport get_requested_gpu_transport(GpuTransport option) {
  const char* setting = std::getenv("GRADSHARD_GPU_TRANSPORT");
  if (option != GpuTransport::automatic || setting == nullptr || *setting == 0) return option;
  const auto* name = std::ranges::find(kTransportNames, setting);
  if (name == kTransportNames.end()) {
    throw_error(
        "GRADSHARD_GPU_TRANSPORT must be automatic, nccl, cuda_aware_mpi or pinned, not '{}'",
        setting);
  }
  return static_cast<GpuTransport>(name - kTransportNames.begin());
}

std::string format_nccl_version(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

bool is_nccl_candidate(GpuTransport requested, std::span<const GpuCapabilities> ranks) {
  return find_unsupported_reason(GpuTransport::nccl, ranks).empty() &&
         (requested == GpuTransport::nccl ||
          (requested == GpuTransport::automatic && find_shared_gpu_reason(ranks).empty()));
}

GpuChoice choose_gpu_transport(GpuTransport requested, std::span<const GpuCapabilities> ranks) {
  if (requested != GpuTransport::automatic) {
    std::string reason = find_unsupported_reason(requested, ranks);
    if (reason.empty() && requested == GpuTransport::nccl) reason = find_nccl_error(ranks);
    if (!reason.empty())
      throw_error<DeviceError>("cannot use the requested GPU transport {}: {}",
                               to_string(requested), reason);
    return {requested, "it was requested"};
  }
  std::string nccl_reason = find_unsupported_reason(GpuTransport::nccl, ranks);
  if (nccl_reason.empty()) nccl_reason = find_shared_gpu_reason(ranks);
  if (nccl_reason.empty()) nccl_reason = find_nccl_error(ranks);
  if (nccl_reason.empty()) return {GpuTransport::nccl, "each rank has its own GPU"};
  const std::string mpi_reason = find_unsupported_reason(GpuTransport::cuda_aware_mpi, ranks);
  if (mpi_reason.empty()) return {GpuTransport::cuda_aware_mpi, nccl_reason};
  return {GpuTransport::pinned, nccl_reason + ", and " + mpi_reason};
}

}  // namespace detail
}  // namespace gradshard
