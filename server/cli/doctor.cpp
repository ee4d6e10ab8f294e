// `gradshard doctor` is a separate executable, so that the other commands run without MPI.

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <iostream>

#include "comm/launcher.h"
#include "comm/mpi/mpi_runtime.h"
#include "comm/mpi/mpi_transport.h"
#include "comm/nccl/nccl_transport.h"
#include "core/kernels/cpu/instruction_set.h"
#include "core/kernels/cuda/runtime.h"
#include "server/checkpoint/manifest.h"

namespace gradshard::detail::cli {
namespace {

constexpr Timeout kJoinTimeout = std::chrono::minutes(1);

struct RankDescription {
  std::array<char, 256> host{};
  cpu_set_t cores{};
  int gpu_index = -1;
  GpuCapabilities capabilities;
};

void print_line(std::string_view label, std::string text) {
  constexpr std::size_t kIndent = 15;
  for (std::size_t offset = 0; (offset = text.find('\n', offset)) != std::string::npos;)
    text.insert(++offset, kIndent, ' ');
  fmt::print("{:<{}}{}\n", label, kIndent, text);
}

/// For example, "0-3, 8".
std::string format_core_set(const cpu_set_t& cores) {
  std::vector<std::string> ranges;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &cores) == 0) continue;
    const int first = core;
    while (core + 1 < CPU_SETSIZE && CPU_ISSET(core + 1, &cores) != 0) ++core;
    ranges.push_back(first == core ? fmt::to_string(core) : fmt::format("{}-{}", first, core));
  }
  return fmt::format("{}", fmt::join(ranges, ", "));
}

/// Assigns a host's GPUs to its ranks round-robin.
RankDescription describe_rank(int local_rank) {
  RankDescription rank;
  gethostname(rank.host.data(), rank.host.size() - 1);
  sched_getaffinity(0, sizeof rank.cores, &rank.cores);
  if (cuda_device_count() > 0) rank.gpu_index = local_rank % cuda_device_count();
  rank.capabilities = get_gpu_capabilities(
      rank.gpu_index >= 0 ? std::optional(Device::cuda(rank.gpu_index)) : std::nullopt);
  rank.capabilities.nccl_version = get_nccl_version();
  return rank;
}

void print_software_versions() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> mpi{};
  int length = 0;
  MPI_Get_library_version(mpi.data(), &length);
  const std::string_view mpi_version = mpi.data();
  const int nccl = get_nccl_version();
  std::string huge_pages = "unknown";
  std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), huge_pages);

  print_line("gradshard", fmt::format("{}, checkpoint format {}, compiler {}", GRADSHARD_VERSION,
                                      kCheckpointVersion, __VERSION__));
  print_line("MPI", std::string(mpi_version.substr(0, mpi_version.find_first_of(",\n"))));
  print_line("CUDA", gpu::describe_devices());
  print_line("NCCL", nccl > 0 ? format_nccl_version(nccl) : "not built in, or not installed");
  print_line("Instructions", std::array{"baseline", "avx2", "avx512"}.at(
                                 static_cast<int>(cpu::choose_instruction_set())));
  print_line("Huge pages", huge_pages);
}

void print_binding(std::string_view label, const RankDescription& rank, bool is_in_job) {
  const long core_count = sysconf(_SC_NPROCESSORS_ONLN);
  std::string text = fmt::format("on {}, cores {} of {}", rank.host.data(),
                                 format_core_set(rank.cores), core_count);
  if (rank.gpu_index >= 0) text += fmt::format(", cuda:{}", rank.gpu_index);
  if (is_in_job && CPU_COUNT(&rank.cores) == 1 && core_count > 1)
    text += "; for more threads, use mpirun --bind-to none";
  print_line(label, text);
}

void print_transport(const std::vector<RankDescription>& ranks, std::string_view note) {
  std::vector<GpuCapabilities> capabilities(ranks.size());
  std::ranges::transform(ranks, capabilities.begin(), &RankDescription::capabilities);
  if (std::ranges::none_of(capabilities, &GpuCapabilities::has_gpu))
    return print_line("Transport", "MPI, as there is no GPU");
  const auto [kind, reason] =
      choose_gpu_transport(get_requested_gpu_transport(GpuTransport::automatic), capabilities);
  print_line("Transport",
             fmt::format("MPI, and for tables on GPUs {}: {}{}", to_string(kind), reason, note));
}

void diagnose_job() {
  MpiTransport mpi(MPI_COMM_WORLD, kJoinTimeout, GpuTransport::automatic);
  const std::vector<RankDescription> ranks = mpi.all_gather(describe_rank(get_local_rank()));
  if (mpi.get_rank() > 0) return;
  print_software_versions();
  for (std::size_t rank = 0; rank < ranks.size(); ++rank)
    print_binding(fmt::format("Rank {}", rank), ranks[rank], true);
  print_transport(ranks, "");
}

void diagnose_host() {
  std::vector<RankDescription> ranks(std::max(1, cuda_device_count()));
  for (int rank = 0; rank < std::ssize(ranks); ++rank) ranks[rank] = describe_rank(rank);
  print_binding("Process", ranks.front(), false);
  print_transport(ranks, "\nwith one rank for each GPU; run this under mpirun to see your job's");
}

void run_diagnostics() {
  const bool is_in_job = has_launcher();
  if (!is_in_job) print_software_versions();
  std::fflush(stdout);  // MPI_Init may abort the process.
  initialize_mpi(nullptr, nullptr,
                 kJoinTimeout);  // Open MPI 5 reports CUDA support only after this call.
  is_in_job ? diagnose_job() : diagnose_host();
  MPI_Finalize();
}

}  // namespace
}  // namespace gradshard::detail::cli

int main() try { gradshard::detail::cli::run_diagnostics(); } catch (const std::exception& error) {
  std::cerr << "gradshard: " << error.what() << '\n';
  return 1;
}
