#pragma once

#include <boost/unordered/unordered_flat_map.hpp>
#include <boost/unordered/unordered_flat_set.hpp>
#include <span>

#include "server/engine/update_batch.h"
#include "server/storage/slot_index.h"

// The keys that a hashed table must have capacity for, besides those that it has.

namespace gradshard::detail {

/// The keys without a row that an assign has reserved, and has not written yet.
class ReservedKeys {
 public:
  IndexGrowth get_growth() const {
    return {std::min(key_count_, std::ssize(keys_)), std::ssize(keys_)};
  }
  bool contains(std::int64_t key) const { return keys_.contains(key); }

  /// Allocates what adding up to `id_count` ids requires.
  void reserve_ids(std::int64_t id_count) { keys_.reserve(keys_.size() + id_count); }
  void add_ids(const SlotIndex& index, std::span<const std::int64_t> ids);
  /// Must precede the insertion of `ids` into `index`.
  void remove_ids(const SlotIndex& index, std::span<const std::int64_t> ids);

 private:
  boost::unordered_flat_set<std::int64_t> keys_;
  std::int64_t key_count_ = 0;  // Those that the index lacks, even as an admission count.
};

/// The distinct keys of the prepared batches, except the reserved ones. It is valid until the index
/// changes.
class PendingKeys {
 public:
  /// The most that the batches add, in any order.
  IndexGrowth get_growth() const { return growth_; }
  /// The size of an index that has only these keys, after the batches.
  IndexGrowth get_total() const { return total_; }
  bool contains(std::int64_t key) const { return occurrence_counts_.contains(key); }

  /// `ids` are those of `batch` for this table.
  void add_ids(const SlotIndex& index, const ReservedKeys& reserved, const UpdateBatch& batch,
               std::span<const std::int64_t> ids);

 private:
  boost::unordered_flat_map<std::int64_t, std::int64_t> occurrence_counts_;
  IndexGrowth growth_;
  IndexGrowth total_;
};

}  // namespace gradshard::detail
