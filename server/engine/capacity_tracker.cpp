#include "server/engine/capacity_tracker.h"

#include <algorithm>
#include <new>

#include "server/engine/pending_keys.h"

namespace gradshard::detail {

struct CapacityTracker::Account {
  std::int64_t table_bytes = 0;
  /// The largest size since `reclaim_memory`. An evicted key's memory stays resident until then.
  std::int64_t peak_bytes = 0;
  std::int64_t charged_bytes = 0;
  std::int64_t pending_id_count = 0;  ///< In prepared batches, if the table can grow.
  ReservedKeys reserved_keys;
  std::optional<PendingKeys> pending_keys;  ///< Only near a limit.
};

void PreparedBatch::Releaser::operator()(const UpdateBatch* /*batch*/) const {
  tracker->remove_batch(position);
}

CapacityTracker::CapacityTracker(Context& context, std::deque<ShardTable>& tables,
                                 std::shared_ptr<MemoryBudget> budget, bool charges_untouched_rows)
    : context_(context),
      tables_(tables),
      reservation_(std::move(budget)),
      charges_untouched_rows_(charges_untouched_rows),
      scratch_(tables) {}

CapacityTracker::~CapacityTracker() = default;

void CapacityTracker::set_policy(Policy policy) {
  for (const UpdateBatch& batch : batches_) {
    if (policy_.reserves_scratch) scratch_.remove_batch(batch);
    if (policy.reserves_scratch) scratch_.add_batch(batch);
  }
  policy_ = policy;
}

// Tables

bool CapacityTracker::is_charged(const TableOptions& options) const {
  return options.device.is_cpu() && (options.hashed || charges_untouched_rows_ ||
                                     !std::holds_alternative<Zeros>(options.init));
}

void CapacityTracker::set_charged_bytes(int table_index, std::int64_t bytes) {
  reservation_.add_bytes(bytes - std::exchange(accounts_[table_index].charged_bytes, bytes));
}

void CapacityTracker::check_new_table(const TableOptions& options, std::int64_t slot_count) {
  const std::int64_t slot_bytes = get_slot_layout(options).get_bytes();
  const MemoryBudget& budget = reservation_.get_budget();
  const auto fits = [&] { return slot_count <= budget.get_available_bytes() / slot_bytes; };
  if (!policy_.limits_new_tables || !is_charged(options) || fits()) return;
  recount_charges();
  if (fits()) return;
  throw_error<OutOfMemory>("it requires {:.0f} bytes per shard, but {}",
                           static_cast<double>(slot_count) * static_cast<double>(slot_bytes),
                           budget.describe_available_bytes());
}

void CapacityTracker::update_table_list() {
  for (; accounts_.size() > tables_.size(); accounts_.pop_back()) {
    reservation_.add_bytes(-accounts_.back().charged_bytes);
    table_bytes_ -= accounts_.back().table_bytes;
  }
  for (int index = static_cast<int>(accounts_.size()); index < std::ssize(tables_); ++index) {
    const std::int64_t bytes = tables_[index].get_byte_count();
    table_bytes_ += accounts_.emplace_back().table_bytes = bytes;
    if (is_charged(tables_[index].get_options())) set_charged_bytes(index, bytes);
  }
}

void CapacityTracker::update_account(int table_index) {
  Account& account = accounts_[table_index];
  const std::int64_t bytes = tables_[table_index].get_byte_count();
  table_bytes_ += bytes - std::exchange(account.table_bytes, bytes);
  account.peak_bytes = std::max(account.peak_bytes, bytes);
  account.pending_keys.reset();
  const std::int64_t charge =
      get_charge({.table_index = table_index, .growth = account.reserved_keys.get_growth()});
  if (account.pending_id_count == 0 || charge > account.charged_bytes)
    set_charged_bytes(table_index, charge);
}

void CapacityTracker::recount_charges() {
  for (Account& account : accounts_) account.pending_keys.reset();
  auto tables = context_.make_vector<TableGrowth>();
  reclaim_memory(tables, nullptr);
  charge_growth(tables);
  for (const TableGrowth& table : tables) update_account(table.table_index);
}

// Reserved keys

void CapacityTracker::reserve_keys(const TableUpdate& update) {
  SlotIndex& index = tables_[update.table_index].get_index();
  index.evict_expired_keys();  // The row of an expired key would count as that key's.
  accounts_[update.table_index].reserved_keys.add_ids(index, update.get_host_ids());
}

void CapacityTracker::consume_keys(const TableUpdate& update) {
  const SlotIndex& index = tables_[update.table_index].get_index();
  if (index.can_grow())
    accounts_[update.table_index].reserved_keys.remove_ids(index, update.get_host_ids());
}

void CapacityTracker::release_keys(int table_index) {
  if (!tables_[table_index].get_index().can_grow()) return;
  accounts_[table_index].reserved_keys = {};
  update_account(table_index);
}

void CapacityTracker::release_all_keys() {
  for (int i = 0; i < std::ssize(tables_); ++i) release_keys(i);
}

// Batches

PreparedBatch CapacityTracker::add_batch(UpdateBatch batch) {
  for (TableUpdate& update : batch.tables) {
    const ShardTable& table = tables_[update.table_index];
    // Counting the growth reads the ids.
    if (table.get_index().can_grow())
      update.ids = context_.make_contiguous(update.ids, table.get_device());
  }
  const auto position = batches_.insert(batches_.end(), std::move(batch));
  for (const TableUpdate& update : position->tables) {
    if (tables_[update.table_index].get_index().can_grow() && position->can_add_keys())
      accounts_[update.table_index].pending_id_count += update.ids.numel();
  }
  if (policy_.reserves_scratch) scratch_.add_batch(*position);
  PreparedBatch prepared;
  prepared.batch_ = {&*position, {this, position}};
  return prepared;
}

void CapacityTracker::remove_batch(PreparedBatch::Iterator position) {
  for (const TableUpdate& update : position->tables) {
    if (!tables_[update.table_index].get_index().can_grow()) continue;
    if (position->can_add_keys())
      accounts_[update.table_index].pending_id_count -= update.ids.numel();
    update_account(update.table_index);
  }
  if (policy_.reserves_scratch) scratch_.remove_batch(*position);
  batches_.erase(position);
}

Expected<> CapacityTracker::reserve_growth(std::span<const PreparedBatch> added,
                                           const PreparedBatch* replaced) {
  const UpdateBatch* replaced_batch = replaced != nullptr ? replaced->batch_.get() : nullptr;
  discard_pending_keys(replaced_batch);
  Expected<> result = capture_error([&] {
    try {
      reserve_growth_or_throw(added, replaced_batch);
    } catch (const std::bad_alloc&) {
      for (Account& account : accounts_) account.pending_keys.reset();
      throw OutOfMemory("cannot allocate the host memory to count the new keys");
    }
  });
  discard_pending_keys(replaced_batch);
  return result;
}

void CapacityTracker::discard_pending_keys(const UpdateBatch* batch) {
  if (batch == nullptr) return;
  for (const TableUpdate& update : batch->tables)
    accounts_[update.table_index].pending_keys.reset();
}

// Assuming that every pending id is new costs nothing. Only near a limit are expired keys evicted
// and the new ids counted, and only if the budget is exhausted are the other tables involved.
void CapacityTracker::reserve_growth_or_throw(std::span<const PreparedBatch> added,
                                              const UpdateBatch* replaced) {
  if (policy_.reserves_scratch) scratch_.allocate_memory(context_, replaced);
  GrowthList tables = bound_growth(added);
  if (tables.empty() || !added.front().get_batch().can_add_keys()) return;
  if (added.front().get_batch().kind == UpdateKind::reserve_keys) {
    Account& account = accounts_[tables.front().table_index];
    account.reserved_keys.reserve_ids(account.pending_id_count);
  }
  if (try_charge_growth(tables) && capture_error([&] { allocate_growth(tables); })) {
    for (const TableGrowth& table : tables) accounts_[table.table_index].pending_keys.reset();
    return;
  }
  count_growth(tables, added, replaced);
  if (!try_charge_growth(tables)) {
    if (is_within_table_limits(tables)) reclaim_memory(tables, replaced);
    if (!try_charge_growth(tables)) {
      if (policy_.limits_growth) throw_status_error(make_capacity_error(tables));
      charge_growth(tables);
    }
  }
  allocate_growth(tables);
}

CapacityTracker::GrowthList CapacityTracker::bound_growth(
    std::span<const PreparedBatch> added) const {
  auto tables = context_.make_vector<TableGrowth>();
  for (const PreparedBatch& batch : added) {
    for (const TableUpdate& update : batch.get_batch().tables) {
      const Account& account = accounts_[update.table_index];
      const std::int64_t id_count = account.pending_id_count;
      if (id_count == 0) continue;
      tables.push_back({update.table_index, true, update.rejected_step_count,
                        IndexGrowth{id_count, id_count} + account.reserved_keys.get_growth()});
    }
  }
  std::ranges::sort(tables, {}, [](const TableGrowth& table) {
    return std::pair(table.table_index, -table.rejected_step_count);
  });
  tables.erase(std::ranges::unique(tables, {}, &TableGrowth::table_index).begin(), tables.end());
  return tables;
}

// The keys are kept until the table changes, so that the batches of one step are each counted once.
void CapacityTracker::count_growth(GrowthList& tables, std::span<const PreparedBatch> added,
                                   const UpdateBatch* replaced) {
  const auto add_keys = [&](const UpdateBatch& batch, FunctionRef<bool(int)> includes_table) {
    for (const TableUpdate& update : batch.tables) {
      if (!includes_table(update.table_index) || !batch.can_add_keys()) continue;
      Account& account = accounts_[update.table_index];
      account.pending_keys->add_ids(tables_[update.table_index].get_index(), account.reserved_keys,
                                    batch, update.get_host_ids());
    }
  };
  const auto is_counted = [&](int table_index) {
    return accounts_[table_index].pending_keys.has_value();
  };
  for (const PreparedBatch& batch : added) add_keys(batch.get_batch(), is_counted);

  auto uncounted = context_.make_vector<int>();
  for (const TableGrowth& table : tables) {
    if (is_counted(table.table_index)) continue;
    tables_[table.table_index].get_index().evict_expired_keys();
    accounts_[table.table_index].pending_keys.emplace();
    uncounted.push_back(table.table_index);
  }
  const auto was_uncounted = [&](int table_index) {
    return std::ranges::binary_search(uncounted, table_index);
  };
  for (auto batch = batches_.begin(); batch != batches_.end() && !uncounted.empty(); ++batch) {
    if (&*batch != replaced) add_keys(*batch, was_uncounted);
  }

  for (TableGrowth& table : tables) {
    const Account& account = accounts_[table.table_index];
    const PendingKeys& pending = *account.pending_keys;
    table.is_limited &= !pending.get_growth().is_zero();
    table.growth = pending.get_growth() + account.reserved_keys.get_growth();
    if (table.rejected_step_count == 0) continue;
    table.expiring = tables_[table.table_index].get_index().count_expiring_keys(
        table.rejected_step_count, [&](std::int64_t key) { return pending.contains(key); });
  }
}

void CapacityTracker::reclaim_memory(GrowthList& tables, const UpdateBatch* replaced) {
  auto all = context_.make_vector<TableGrowth>();
  for (int i = 0; i < std::ssize(tables_); ++i) {
    if (!tables_[i].get_index().can_grow()) continue;
    tables_[i].release_unused_memory();
    accounts_[i].peak_bytes = 0;
    const auto known = std::ranges::lower_bound(tables, i, {}, &TableGrowth::table_index);
    all.push_back(known != tables.end() && known->table_index == i ? *known : TableGrowth{i});
  }
  tables = std::move(all);
  count_growth(tables, {}, replaced);
}

// Charges

std::int64_t CapacityTracker::get_charge(const TableGrowth& table) const {
  return std::max(accounts_[table.table_index].peak_bytes,
                  tables_[table.table_index].get_byte_count(table.get_net_growth()));
}

std::int64_t CapacityTracker::get_added_bytes(const GrowthList& tables) const {
  std::int64_t bytes = 0;
  for (const TableGrowth& table : tables)
    bytes += get_charge(table) - accounts_[table.table_index].charged_bytes;
  return bytes;
}

bool CapacityTracker::is_within_table_limits(const GrowthList& tables) const {
  return std::ranges::all_of(tables, [&](const TableGrowth& table) {
    return !table.is_limited || tables_[table.table_index].is_within_limits(table.get_net_growth());
  });
}

bool CapacityTracker::try_charge_growth(const GrowthList& tables) {
  if (std::ranges::none_of(tables, &TableGrowth::is_limited)) {
    charge_growth(tables);
    return true;
  }
  if (!is_within_table_limits(tables) || !reservation_.try_add_bytes(get_added_bytes(tables)))
    return false;
  for (const TableGrowth& table : tables)
    accounts_[table.table_index].charged_bytes = get_charge(table);
  return true;
}

void CapacityTracker::charge_growth(const GrowthList& tables) {
  for (const TableGrowth& table : tables) set_charged_bytes(table.table_index, get_charge(table));
}

void CapacityTracker::allocate_growth(const GrowthList& tables) {
  for (const TableGrowth& table : tables)
    tables_[table.table_index].reserve_growth(context_, table.growth);
}

IndexGrowth CapacityTracker::get_min_growth(const TableGrowth& table) const {
  const ShardTable& shard_table = tables_[table.table_index];
  const Account& account = accounts_[table.table_index];
  if (!table.is_limited || !shard_table.get_options().hashed->evict_after)
    return table.get_net_growth();
  const SlotIndex& index = shard_table.get_index();
  return account.pending_keys->get_total() + account.reserved_keys.get_growth() -
         IndexGrowth{index.get_key_count(), index.get_row_count()};
}

// A step that no expiry can make fit has no `full_table_index`, so retrying it ages no keys.
RequestError CapacityTracker::make_capacity_error(const GrowthList& tables) const {
  const TableGrowth* largest = nullptr;
  std::int64_t max_expirable_bytes = -1;
  std::int64_t expirable_bytes = 0;
  for (const TableGrowth& table : tables) {
    if (!table.is_limited) continue;
    const ShardTable& shard_table = tables_[table.table_index];
    const IndexGrowth min_growth = get_min_growth(table);
    if (auto result = capture_error([&] { shard_table.check_limits(table.get_net_growth()); });
        !result) {
      if (shard_table.is_within_limits(min_growth))
        result.error().full_table_index = table.table_index;
      return result.error();
    }
    const std::int64_t bytes = get_charge(table) - shard_table.get_byte_count(min_growth);
    expirable_bytes += bytes;
    if (bytes <= max_expirable_bytes) continue;
    max_expirable_bytes = bytes;
    largest = &table;
  }
  const MemoryBudget& budget = reservation_.get_budget();
  const std::int64_t added_bytes = get_added_bytes(tables);
  const bool fits_after_expiry = added_bytes - expirable_bytes <= budget.get_available_bytes();
  return {Status::out_of_memory,
          fmt::format("table '{}' is full: the new keys require {} bytes, but only {}",
                      tables_[largest->table_index].get_options().name, added_bytes,
                      budget.describe_available_bytes()),
          fits_after_expiry ? largest->table_index : -1};
}

}  // namespace gradshard::detail
