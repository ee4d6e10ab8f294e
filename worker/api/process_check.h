#pragma once

#include <memory>

// A forked child inherits its parent's clusters, but their connections, threads and GPU remain the
// parent's.

namespace gradshard::detail {

/// As `getpid`, without a system call.
int get_process_id();
/// Throws InvalidArgument unless this process is the one that created a cluster.
void check_owner_process(int owner_process_id);
/// Keeps `object` alive until the process ends, so that its destructor never runs.
void leak_object(std::shared_ptr<void> object);

}  // namespace gradshard::detail
