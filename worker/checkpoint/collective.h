#pragma once

#include <string>
#include <vector>

#include "worker/client/request_queue.h"

namespace gradshard::detail {

/// Exchanges small results between workers, through shard 0. `call_name` must be the same on all.
class Collective {
 public:
  Collective(const Node& node, RequestQueue& queue) : node_(node), queue_(queue) {}

  /// In `sync`, all workers call `assign`, `save` and `load` collectively. Otherwise,
  /// independently.
  int get_rank_in_call() const { return is_collective() ? node_.get_rank() : 0; }

  /// Runs `body` on every worker of the call. If it throws on any worker, this throws on all.
  void run_collectively(const std::string& call_name, FunctionRef<void()> body);
  /// Runs `body` on the call's first worker. All workers return its result, or throw its error.
  std::string broadcast_result(const std::string& call_name, FunctionRef<std::string()> body);
  /// Returns the payloads of all workers of the call on the first, and none on the others.
  std::vector<std::string> gather_payloads(const std::string& call_name,
                                           const std::string& payload);
  /// The size in which a long payload is sent. It bounds a shard's memory for each worker.
  std::size_t get_chunk_bytes() const;
  /// For all workers, whatever the consistency.
  void wait_at_barrier();

 private:
  bool is_collective() const { return node_.get_job().consistency == Consistency::sync; }
  std::vector<std::string> all_gather_payloads(const std::string& call_name,
                                               const std::string& payload,
                                               bool skips_result = false);
  void begin_operation();

  const Node& node_;
  RequestQueue& queue_;
};

}  // namespace gradshard::detail
