#pragma once

#include <span>
#include <vector>

#include "core/base/function_ref.h"
#include "server/storage/row_store.h"

namespace gradshard::detail {

/// What a checkpoint stores of a key, besides its row.
struct KeyRecord {
  /// Never stored. As an `admission_count`, it makes `insert_ids` skip the key.
  static constexpr std::int32_t kSkipped = INT32_MIN;

  std::int64_t key = 0;
  std::int32_t idle_step_count = 0;
  std::int32_t admission_count = 0;  ///< 0 once the key has a row.
};
inline constexpr std::int64_t kKeyRecordWords = sizeof(KeyRecord) / 4;

/// An upper bound of what pending updates add to an index.
struct IndexGrowth {
  bool is_zero() const { return key_count == 0 && row_count == 0; }
  IndexGrowth operator+(IndexGrowth other) const {
    return {key_count + other.key_count, row_count + other.row_count};
  }
  IndexGrowth operator-(IndexGrowth other) const {
    return {key_count - other.key_count, row_count - other.row_count};
  }

  std::int64_t key_count = 0;
  std::int64_t row_count = 0;
};

/// The memory that a key has in an index, which it keeps after it has expired until it is evicted.
struct KeyStatus {
  bool is_indexed = false;                    ///< With a row, or with an admission count.
  bool is_padding = false;                    ///< A step ignores it.
  std::int64_t missing_occurrence_count = 0;  ///< Until it gets a row. 0 if it has one.
};

/// Keys that have been given a slot, which the table must now initialize.
struct NewRows {
  explicit NewRows(Context& context)
      : keys(context.make_vector<std::int64_t>()), slots(context.make_vector<std::int64_t>()) {}

  void add_row(std::int64_t key, std::int64_t slot) {
    keys.push_back(key);
    slots.push_back(slot);
  }

  PooledVector<std::int64_t> keys;
  PooledVector<std::int64_t> slots;
};

/// Maps one shard's ids of a table to slots. Ids are contiguous and on the table's device. Except
/// in `find_slots`, they are int64 and distinct. The defaults suit an index that never changes.
class SlotIndex {
 public:
  SlotIndex() = default;
  SlotIndex(const SlotIndex&) = delete;
  SlotIndex& operator=(const SlotIndex&) = delete;
  virtual ~SlotIndex() = default;

  /// Whether updates add ids, so that an id may have no row yet.
  virtual bool can_grow() const { return false; }
  /// All slots in use are below this.
  virtual std::int64_t get_slot_count() const = 0;
  /// The size of the index and of its rows after `growth`.
  virtual std::int64_t get_byte_count(std::int64_t slot_bytes, IndexGrowth growth) const = 0;

  virtual SlotSpan find_slots(Context& context, const Tensor& ids) const = 0;
  /// Counts a step that pushes `ids`, and returns their slots after it.
  virtual SlotSpan record_step(Context& context, const Tensor& ids, NewRows& /*new_rows*/) {
    return find_slots(context, ids);
  }
  /// Adds `ids`, and returns their slots. Each gets a row at once, unless `records` has one for
  /// each id: the index then restores those.
  virtual SlotSpan insert_ids(Context& context, const Tensor& ids,
                              std::span<const KeyRecord> /*records*/, NewRows& /*new_rows*/) {
    return find_slots(context, ids);
  }

  /// What a step that pushes `ids` would add or, with `bypass_admission`, `insert_ids`.
  IndexGrowth count_growth(std::span<const std::int64_t> ids, bool bypass_admission) const {
    IndexGrowth growth;
    visit_keys(ids, [&](std::int64_t /*key*/, KeyStatus status) {
      if (status.is_padding && !bypass_admission) return;
      const std::int64_t missing_count = status.missing_occurrence_count;
      if (!status.is_indexed) ++growth.key_count;
      if (missing_count == 1 || (missing_count > 0 && bypass_admission)) ++growth.row_count;
    });
    return growth;
  }
  virtual void visit_keys(std::span<const std::int64_t> /*ids*/,
                          FunctionRef<void(std::int64_t key, KeyStatus)> /*visit*/) const {}
  /// Whether all slot numbers are representable after `growth`.
  virtual bool can_address(IndexGrowth /*growth*/) const { return true; }
  /// Allocates what adding up to `id_count` ids requires. Throws OutOfMemory.
  virtual void reserve_ids(std::int64_t /*id_count*/) {}
  /// Frees the keys that have expired, in amortized time linear in their number. It changes no
  /// result.
  virtual void evict_expired_keys() {}
  /// Counts `step_count` steps in which no key occurred, except that `kept_ids` do not age.
  virtual void age_keys(std::int64_t /*step_count*/, std::span<const std::int64_t> /*kept_ids*/) {}
  /// What `age_keys` would evict.
  virtual IndexGrowth count_expiring_keys(std::int64_t /*step_count*/,
                                          FunctionRef<bool(std::int64_t key)> /*is_kept*/) {
    return {};
  }
  /// Moves rows into free slots, until no slot below `get_slot_count` is free. It takes time linear
  /// in all keys, and changes no result.
  virtual void compact_slots(
      FunctionRef<void(std::int64_t source, std::int64_t target)> /*move_row*/) {}
  /// Removes `ids`, with their rows and admission counts.
  virtual void erase_ids(std::span<const std::int64_t> /*ids*/) {}
  /// Removes all keys, for a table that has had `step_count` steps.
  virtual void clear_keys(std::int64_t /*step_count*/) {}

  /// The number of keys, with or without a row. It includes expired ones until they are evicted.
  virtual std::int64_t get_key_count() const { return 0; }
  /// The number of slots that are not free.
  virtual std::int64_t get_row_count() const { return get_slot_count(); }
  /// Fills `records` and `slots` with the next keys. `cursor` starts at 0, and the index must not
  /// change during a scan.
  virtual void scan_keys(std::int64_t& /*cursor*/, std::span<KeyRecord> /*records*/,
                         std::span<std::int64_t> /*slots*/) const {}
  /// Returns the keys of one of `partition_count` partitions of about equal size. A key's partition
  /// depends only on `get_partitioning_id`, so the index may change between calls.
  virtual std::vector<KeyRecord> list_partition(int /*partition_index*/,
                                                int /*partition_count*/) const {
    return {};
  }
  virtual std::int64_t get_partitioning_id() const { return 0; }
};

/// The index of a dense table: a row's slot follows from its id by arithmetic, which kernels do.
class DenseIndex final : public SlotIndex {
 public:
  DenseIndex(std::int64_t row_count, Placement placement)
      : row_count_(row_count), placement_(placement) {}

  std::int64_t get_slot_count() const override { return placement_.get_slot_count(row_count_); }
  std::int64_t get_byte_count(std::int64_t slot_bytes, IndexGrowth /*growth*/) const override {
    return get_slot_count() * slot_bytes;
  }
  SlotSpan find_slots(Context& /*context*/, const Tensor& ids) const override {
    return {make_index_array(ids), ids.numel(), row_count_, placement_};
  }

 private:
  std::int64_t row_count_;
  Placement placement_;
};

}  // namespace gradshard::detail
