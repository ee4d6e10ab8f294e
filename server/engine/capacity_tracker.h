#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "server/engine/scratch_reservation.h"
#include "server/engine/update_batch.h"
#include "server/protocol/reply.h"
#include "server/storage/memory_budget.h"
#include "server/storage/shard_table.h"

namespace gradshard::detail {

/// Charges a shard's host tables to the memory budget, each with the growth that the prepared
/// batches and the reserved keys can cause.
class CapacityTracker {
 public:
  /// See ShardEngineOptions.
  CapacityTracker(Context& context, std::deque<ShardTable>& tables,
                  std::shared_ptr<MemoryBudget> budget, bool charges_untouched_rows);
  ~CapacityTracker();

  struct Policy {
    // Memory is counted even where its limit is not enforced.
    bool limits_new_tables = true;
    bool limits_growth = true;
    /// Whether preparing also holds the temporary memory for applying, as a logged batch needs.
    bool reserves_scratch = false;
  };
  void set_policy(Policy policy);
  const Policy& get_policy() const { return policy_; }
  /// Whether a table with these options counts toward the budget.
  bool is_charged(const TableOptions& options) const;
  /// Returns an empty part of the budget, for what a load will add.
  MemoryReservation create_reservation() const {
    return MemoryReservation(reservation_.share_budget());
  }
  /// The size of all tables, on any device.
  std::int64_t get_table_bytes() const { return table_bytes_; }

  /// Throws OutOfMemory unless a new table with `slot_count` slots fits.
  void check_new_table(const TableOptions& options, std::int64_t slot_count);
  /// Must follow each addition or removal of a table.
  void update_table_list();
  /// Evicts expired keys, frees the memory of removed ones, and sets the charges to exact counts.
  /// It must follow a load, and must not run during a scan of keys.
  void recount_charges();

  /// The batch is not prepared until `reserve_growth` has succeeded.
  PreparedBatch add_batch(UpdateBatch batch);
  /// Charges and allocates the capacity for the batches that were `added` last, and for all others
  /// except `replaced`.
  Expected<> reserve_growth(std::span<const PreparedBatch> added, const PreparedBatch* replaced);
  /// Returns the scratch memory to the context's pool, for applying.
  void release_scratch() {
    if (policy_.reserves_scratch) scratch_.release_memory();
  }

  /// Applies a prepared update of `UpdateKind::reserve_keys`.
  void reserve_keys(const TableUpdate& update);
  /// Must precede applying a prepared assign.
  void consume_keys(const TableUpdate& update);
  /// Drops what `reserve_keys` has reserved in a table.
  void release_keys(int table_index);
  void release_all_keys();

 private:
  friend class PreparedBatch;

  struct Account;
  struct TableGrowth {
    IndexGrowth get_net_growth() const { return growth - expiring; }

    int table_index = 0;
    /// Whether it can reject the new batches. Those that add nothing are accepted even by a table
    /// that is over its limit.
    bool is_limited = false;
    std::int64_t rejected_step_count = 0;
    IndexGrowth growth = {};
    IndexGrowth expiring = {};  ///< What `rejected_step_count` evicts.
  };
  using GrowthList = PooledVector<TableGrowth>;

  void set_charged_bytes(int table_index, std::int64_t bytes);
  /// Must follow each change of a table that can grow.
  void update_account(int table_index);
  void remove_batch(PreparedBatch::Iterator position);

  void reserve_growth_or_throw(std::span<const PreparedBatch> added, const UpdateBatch* replaced);
  /// For the tables to which `added` has ids, in ascending order, assuming that all ids are new.
  GrowthList bound_growth(std::span<const PreparedBatch> added) const;
  /// Replaces the bounds in `tables` by exact counts.
  void count_growth(GrowthList& tables, std::span<const PreparedBatch> added,
                    const UpdateBatch* replaced);
  /// Frees the unused memory of all tables that can grow, and adds them to `tables`.
  void reclaim_memory(GrowthList& tables, const UpdateBatch* replaced);
  void discard_pending_keys(const UpdateBatch* batch);

  std::int64_t get_charge(const TableGrowth& table) const;
  std::int64_t get_added_bytes(const GrowthList& tables) const;
  bool is_within_table_limits(const GrowthList& tables) const;
  bool try_charge_growth(const GrowthList& tables);
  void charge_growth(const GrowthList& tables);
  void allocate_growth(const GrowthList& tables);
  /// The growth if all keys expire that no prepared batch has, and that can expire.
  IndexGrowth get_min_growth(const TableGrowth& table) const;
  RequestError make_capacity_error(const GrowthList& tables) const;

  Context& context_;
  std::deque<ShardTable>& tables_;
  MemoryReservation reservation_;
  bool charges_untouched_rows_;
  Policy policy_;
  ScratchReservation scratch_;
  std::vector<Account> accounts_;
  std::int64_t table_bytes_ = 0;
  std::pmr::unsynchronized_pool_resource node_memory_;
  std::pmr::list<UpdateBatch> batches_{&node_memory_};
};

}  // namespace gradshard::detail
