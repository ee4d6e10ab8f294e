#pragma once

#include <algorithm>
#include <span>

#include "server/protocol/table_checks.h"
#include "worker/client/request_queue.h"
#include "worker/training/planner.h"

namespace gradshard::detail {

/// What the parts of a worker share.
struct TrainingContext {
  /// Returns the local engine if there is one and all these tables are on `device`, or else null.
  /// Calls of it need no request, and never wait for a GPU.
  ShardEngine* get_direct_engine(std::span<const int> table_indices, Device device) const {
    ShardEngine* engine = queue.get_client().get_local_engine();
    const auto is_on_device = [&](int table_index) {
      return catalog.get_options(table_index).device.is_cpu() == device.is_cpu();
    };
    return engine != nullptr && std::ranges::all_of(table_indices, is_on_device) ? engine : nullptr;
  }

  /// A local shard gets it at once, for the replays of a CUDA graph. Others get it with each step.
  void set_learning_rate(int table_index, double learning_rate) const {
    CatalogEntry& table = catalog.get_entry(table_index);
    check_learning_rate(table.options, learning_rate);
    table.learning_rate = learning_rate;
    if (ShardEngine* engine = queue.get_client().get_local_engine())
      engine->get_table(table_index).get_optimizer().set_learning_rate(context, learning_rate);
  }

  Context& context;
  Catalog& catalog;
  Planner& planner;
  RequestQueue& queue;
};

}  // namespace gradshard::detail
