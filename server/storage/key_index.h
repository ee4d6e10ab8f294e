#pragma once

#include <gradshard/table_options.h>

#include <span>
#include <vector>

#include "server/storage/expiry_tree.h"
#include "server/storage/slot_index.h"

namespace gradshard::detail {

/// The index of a hashed table: an open-addressing map from keys to slots, on the host. An expired
/// key is absent from that step on, regardless of when its memory is reclaimed.
///
/// A lookup reads one cache line, and a key takes 20 to 30 bytes. Boost's flat map takes up to 39,
/// and cannot be prefetched.
class KeyIndex final : public SlotIndex {
 public:
  static constexpr std::int64_t kBytesPerKey = 32;

  /// A step never admits `padding`.
  KeyIndex(const Hashed& options, Padding padding);

  bool can_grow() const override { return true; }
  std::int64_t get_slot_count() const override { return slot_count_; }
  std::int64_t get_byte_count(std::int64_t slot_bytes, IndexGrowth growth) const override;

  SlotSpan find_slots(Context& context, const Tensor& ids) const override;
  SlotSpan record_step(Context& context, const Tensor& ids, NewRows& new_rows) override;
  SlotSpan insert_ids(Context& context, const Tensor& ids, std::span<const KeyRecord> records,
                      NewRows& new_rows) override;

  void visit_keys(std::span<const std::int64_t> ids,
                  FunctionRef<void(std::int64_t, KeyStatus)> visit) const override;
  bool can_address(IndexGrowth growth) const override;
  void reserve_ids(std::int64_t id_count) override;
  void evict_expired_keys() override;
  void age_keys(std::int64_t step_count, std::span<const std::int64_t> kept_ids) override;
  IndexGrowth count_expiring_keys(std::int64_t step_count,
                                  FunctionRef<bool(std::int64_t)> is_kept) override;
  void compact_slots(FunctionRef<void(std::int64_t, std::int64_t)> move_row) override;
  void erase_ids(std::span<const std::int64_t> ids) override;
  void clear_keys(std::int64_t step_count) override;

  std::int64_t get_key_count() const override { return key_count_; }
  std::int64_t get_row_count() const override { return slot_count_ - std::ssize(free_slots_); }
  void scan_keys(std::int64_t& cursor, std::span<KeyRecord> records,
                 std::span<std::int64_t> slots) const override;
  std::vector<KeyRecord> list_partition(int partition_index, int partition_count) const override;
  /// Clients see it, so it has only half of the salt's bits.
  std::int64_t get_partitioning_id() const override {
    return map_hash_to_range(hash_key(salt_), INT32_MAX);
  }

 private:
  struct Bucket {
    static constexpr std::uint32_t kHasRow = 1U << 31;

    bool is_used() const { return state != 0; }
    bool has_row() const { return state >= kHasRow; }
    std::int64_t get_slot() const { return has_row() ? std::int64_t{state - kHasRow} : kNoRow; }

    std::int64_t key;
    std::uint32_t last_update_step;  ///< Its low bits.
    std::uint32_t state;             ///< The admission count, or kHasRow plus the slot.
  };

  bool can_evict() const { return evict_after_ != INT64_MAX; }
  KeyRecord make_record(const Bucket& bucket) const;
  SlotSpan to_slot_span(const Tensor& slots) const;
  bool is_present(const Bucket& bucket) const {
    return bucket.is_used() &&
           static_cast<std::int32_t>(step_ - bucket.last_update_step) < evict_after_;
  }

  std::int64_t get_bucket_index(std::int64_t key) const {
    return map_hash_to_range(hash_key(key ^ salt_), capacity_);
  }
  /// Returns the key's bucket, or the unused one where it would be inserted.
  Bucket& find_bucket(std::int64_t key) const;
  /// Calls `visit(position, find_bucket(keys[position]))` for the positions from `begin` up to
  /// `end`. No key may be inserted meanwhile.
  template <class Visit>
  void visit_buckets(std::span<const std::int64_t> keys, std::int64_t begin, std::int64_t end,
                     const Visit& visit) const;
  /// For a loop over `keys` that is at `position`.
  void prefetch_bucket(std::span<const std::int64_t> keys, std::int64_t position) const;
  /// An absent key gets a bucket with a state of 0, which the caller must change.
  Bucket& find_or_insert_bucket(std::int64_t key);
  void allocate_slot(Bucket& bucket, NewRows& new_rows);
  /// Moves later buckets of the probe sequence back, so the bucket may then have another key.
  void erase_bucket(std::int64_t bucket_index);
  /// Calls `visit` with the index of each bucket whose key has been idle for `min_idle_step_count`.
  /// If `visit` erases the bucket it returns true, and the bucket is examined again.
  template <class Visit>
  void visit_idle_buckets(std::int64_t min_idle_step_count, const Visit& visit);
  void rehash();

  std::int64_t admit_after_;
  std::int64_t evict_after_;
  Padding padding_;
  // Without it, keys in another index's order, as in a checkpoint, would form long probe sequences.
  std::int64_t salt_;
  std::uint32_t step_ = 0;
  std::uint32_t last_eviction_step_ = 0;

  Tensor memory_;
  Bucket* buckets_ = nullptr;
  std::int64_t capacity_ = 0;
  std::int64_t key_count_ = 0;
  std::int64_t slot_count_ = 0;
  std::vector<std::uint32_t> free_slots_;
  ExpiryTree expiry_tree_;  // Only if keys can be evicted.

  std::int64_t reserved_key_count_ = 0;  // How many more keys `reserve_ids` has provided for.
  Tensor spare_memory_;                  // For the next rehash. Untouched until then.
};

}  // namespace gradshard::detail
