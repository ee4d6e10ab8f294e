#include <gradshard/cluster.h>

#include "comm/tcp/socket_transport.h"
#include "core/base/throw_error.h"
#include "worker/api/job_node.h"

namespace gradshard {

Cluster Cluster::from_rendezvous(const Rendezvous& rendezvous, const ClusterOptions& options) {
  detail::validate_cluster_options({}, rendezvous.size);
  if (rendezvous.rank < 0 || rendezvous.rank >= rendezvous.size) {
    detail::throw_error("from_rendezvous: rank must be from 0 to {}, got {}", rendezvous.size - 1,
                        rendezvous.rank);
  }
  if (!rendezvous.all_gather && rendezvous.size > 1)
    detail::throw_error("from_rendezvous: all_gather must be set for {} ranks", rendezvous.size);
  return Cluster(detail::create_job_node(options, [&](detail::Timeout timeout,
                                                      GpuTransport requested) {
    return detail::make_socket_transport(rendezvous, timeout, requested, options.is_interrupted);
  }));
}

bool Cluster::overlaps_steps() const { return get_node().overlaps_steps(); }

}  // namespace gradshard
