#pragma once

#include <gradshard/rendezvous.h>

#include <functional>
#include <memory>

#include "comm/job_transport.h"

namespace gradshard::detail {

/// Collective. Returns a transport over TCP connections between all ranks of `rendezvous`. It
/// writes the queued sends together when it is polled. A receive from a peer that has closed its
/// connection throws PeerError, and a send to it is discarded.
std::unique_ptr<JobTransport> make_socket_transport(const Rendezvous& rendezvous, Timeout timeout,
                                                    GpuTransport requested_transport,
                                                    const std::function<bool()>& is_interrupted);

}  // namespace gradshard::detail
