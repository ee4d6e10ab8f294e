#pragma once

#include <gradshard/cluster.h>

#include <barrier>
#include <functional>
#include <future>
#include <string>
#include <vector>

namespace gradshard {

/// Runs `run_rank` on a thread for each rank, with a Rendezvous that connects those threads. Rank 0
/// runs on the caller's thread. Rethrows the exception of the first rank that has one.
inline void run_with_rendezvous(int rank_count,
                                const std::function<void(const Rendezvous&)>& run_rank) {
  std::barrier barrier(rank_count);
  std::vector<std::string> records(rank_count);
  const auto start_rank = [&](int rank) {
    const auto all_gather = [&, rank](const std::string& bytes) {
      records[rank] = bytes;
      barrier.arrive_and_wait();
      std::vector<std::string> gathered = records;
      barrier.arrive_and_wait();
      return gathered;
    };
    run_rank({rank, rank_count, all_gather});
  };
  std::vector<std::future<void>> threads;
  for (int rank = 1; rank < rank_count; ++rank)
    threads.push_back(std::async(std::launch::async, start_rank, rank));
  start_rank(0);
  for (std::future<void>& thread : threads) thread.get();
}

/// Like `Cluster::run_threads`, over loopback sockets.
inline void run_on_sockets(int rank_count, const ClusterOptions& options,
                           const std::function<void(Cluster&)>& program) {
  run_with_rendezvous(rank_count, [&](const Rendezvous& rendezvous) {
    Cluster cluster = Cluster::from_rendezvous(rendezvous, options);
    program(cluster);
  });
}

}  // namespace gradshard
