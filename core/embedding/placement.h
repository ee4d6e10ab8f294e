#pragma once

#include <cstdint>

#include "core/base/hash.h"
#include "core/base/host_device.h"

namespace gradshard::detail {

/// Distributes a table over S shards. Each group of S consecutive rows occupies one slot on every
/// shard, rotated by a hash of the group, so that strided ids balance as well as consecutive ones.
class Placement {
 public:
  // Within these limits, multiplying by the reciprocal divides exactly.
  static constexpr std::int64_t kMaxRowCount = std::int64_t{1} << 44;
  static constexpr int kMaxShardCount = 1 << 16;

  Placement() = default;
  explicit Placement(int shard_count)
      : reciprocal_(UINT64_MAX / static_cast<std::uint64_t>(shard_count) + 1),
        shard_count_(shard_count) {}

  GRADSHARD_HOST_DEVICE int get_shard_count() const { return shard_count_; }
  std::int64_t get_slot_count(std::int64_t row_count) const {
    return (row_count + shard_count_ - 1) / shard_count_;
  }

  GRADSHARD_HOST_DEVICE std::int64_t get_slot(std::int64_t row_id) const {
    if (shard_count_ == 1) return row_id;
    return static_cast<std::int64_t>(static_cast<unsigned __int128>(row_id) * reciprocal_ >> 64);
  }

  GRADSHARD_HOST_DEVICE int get_shard(std::int64_t row_id) const {
    if (shard_count_ == 1) return 0;
    const std::int64_t slot = get_slot(row_id);
    const int shard = static_cast<int>(row_id - slot * shard_count_) + get_rotation(slot);
    return shard < shard_count_ ? shard : shard - shard_count_;
  }

  int get_shard_of_key(std::int64_t key) const {
    return static_cast<int>(map_hash_to_range(hash_key(key), shard_count_));
  }

  /// For the last slot, the result may exceed the table's last row id.
  GRADSHARD_HOST_DEVICE std::int64_t get_row_id(int shard, std::int64_t slot) const {
    const int offset = shard - get_rotation(slot);
    return slot * shard_count_ + (offset < 0 ? offset + shard_count_ : offset);
  }

 private:
  GRADSHARD_HOST_DEVICE int get_rotation(std::int64_t slot) const {
    return static_cast<int>((generate_random_bits(0, slot) >> 32) * shard_count_ >> 32);
  }

  std::uint64_t reciprocal_ = 0;
  int shard_count_ = 1;
};

}  // namespace gradshard::detail
