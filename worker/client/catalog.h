#pragma once

#include <gradshard/table_options.h>

#include <atomic>
#include <deque>
#include <map>
#include <optional>
#include <string_view>

#include "server/protocol/partial_load_state.h"
#include "server/protocol/table_spec.h"

namespace gradshard::detail {

struct CatalogEntry {
  /// Throws if a failed load has left the table unusable.
  void check_fully_loaded() const { partial_load.check_fully_loaded(options); }

  TableOptions options;
  double learning_rate = 0;
  PartialLoadState partial_load = {};
  bool was_found_trained = false;
  /// Whether a service had the table untrained, and without a finished assign or load.
  bool was_found_unassigned = false;
  /// For the `TableUpdate::rejected_step_count` of this worker's next step on the table.
  std::int64_t rejected_step_count = 0;
  std::optional<double> beta1 = {};  ///< It replaces that of Adam in this worker's steps.
  std::optional<std::int64_t> loaded_step = {};
};

/// The tables that a worker knows. They have the same indices on all workers and shards.
class Catalog {
 public:
  int get_table_count() const { return static_cast<int>(entries_.size()); }
  /// References stay valid when tables are added.
  CatalogEntry& get_entry(int table_index) { return entries_[table_index]; }
  const CatalogEntry& get_entry(int table_index) const { return entries_[table_index]; }
  const TableOptions& get_options(int table_index) const { return entries_[table_index].options; }
  std::optional<int> find_table(std::string_view name) const {
    const auto found = indices_.find(name);
    return found == indices_.end() ? std::nullopt : std::optional(found->second);
  }
  /// Returns the table's index.
  int add_table(const TableOptions& options) {
    entries_.push_back({options, get_optimizer_learning_rate(options.optimizer)});
    return indices_[entries_.back().options.name] = get_table_count() - 1;
  }
  /// Requires that nothing refers to the tables from `table_index` on.
  void remove_tables_from(int table_index) {
    for (; get_table_count() > table_index; entries_.pop_back())
      indices_.erase(entries_.back().options.name);
  }

  /// Unique in this process. Objects that contain table indices record it.
  std::uint64_t get_id() const { return id_; }
  /// Throws unless `catalog_id` is this catalog's. `object_name` is such as "lookup".
  void check_id(std::uint64_t catalog_id, const char* object_name) const {
    if (catalog_id != id_) throw_error("this {} belongs to another cluster", object_name);
  }

 private:
  static inline std::atomic<std::uint64_t> last_id_ = 0;
  std::uint64_t id_ = ++last_id_;
  std::deque<CatalogEntry> entries_;
  std::map<std::string, int, std::less<>> indices_;  // By name.
};

}  // namespace gradshard::detail
