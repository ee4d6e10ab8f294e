#pragma once

#include <functional>
#include <string>
#include <vector>

namespace gradshard {

/// How the processes of a job find each other without MPI. It is used only while a cluster forms,
/// to exchange addresses and the job's secret.
struct Rendezvous {
  int rank = 0;
  int size = 1;
  /// Collective. Returns every rank's `bytes`, in rank order. All ranks pass the same number of
  /// bytes. It must have its own timeout, and only the job's ranks may read what it transfers.
  std::function<std::vector<std::string>(const std::string& bytes)> all_gather = {};

  // A job on one host listens on loopback, and ignores these two.

  /// The network interface on which this rank listens, such as "eth0".
  std::string interface_name = {};
  /// Without an `interface_name`, this rank listens on the address from which it reaches this host.
  /// The default is its own host name.
  std::string coordinator_host = {};
};

}  // namespace gradshard
