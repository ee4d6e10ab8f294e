#pragma once

#include <chrono>
#include <cmath>
#include <string_view>

#include "python/bindings.h"

// Converts the arguments that the factories of Cluster share.

namespace gradshard::python {

inline double get_default_timeout() {
  return std::chrono::duration<double>(ClusterOptions().timeout).count();
}

inline std::chrono::milliseconds to_timeout(double seconds) {
  constexpr double kMaxTimeoutSeconds = 1e12;
  if (!(std::abs(seconds) < kMaxTimeoutSeconds))
    detail::throw_error("timeout must be finite and below {} s, not {}", kMaxTimeoutSeconds,
                        seconds);
  return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

inline Consistency parse_consistency(std::string_view name) {
  return parse_enum<Consistency>("consistency", name, {"sync", "bounded", "async"});
}

inline ClusterOptions make_cluster_options(int server_count, int thread_count, double timeout,
                                           std::string_view consistency, int staleness,
                                           std::string_view gpu_transport, bool overlap_steps) {
  return {.servers = server_count,
          .threads = thread_count,
          .timeout = to_timeout(timeout),
          .gpu_transport = parse_enum<GpuTransport>(
              "gpu_transport", gpu_transport, {"automatic", "nccl", "cuda_aware_mpi", "pinned"}),
          .consistency = parse_consistency(consistency),
          .staleness = staleness,
          .is_interrupted = is_interrupted,
          .overlap_steps = overlap_steps};
}

}  // namespace gradshard::python
