#include "server/storage/key_index.h"

#include <algorithm>
#include <array>

#include "core/io/random.h"
#include "core/kernels/cpu/rows.h"
#include "server/protocol/table_checks.h"

namespace gradshard::detail {
namespace {

constexpr std::int64_t kMaxSlotCount = 2'000'000'000;  // Below 2^31, with a margin for one step.
constexpr std::int64_t kBucketsPerBlock = 16;          // Of the ExpiryTree.

// Linear probing, with a load factor from 54% to 80%.
std::int64_t get_capacity(std::int64_t key_count) {
  return std::max<std::int64_t>(64, key_count * 15 / 8);
}
bool is_overloaded(std::int64_t key_count, std::int64_t capacity) {
  return 5 * key_count > 4 * capacity;
}

std::span<const std::int64_t> get_keys(const Tensor& ids) {
  return {ids.data<std::int64_t>(), static_cast<std::size_t>(ids.numel())};
}

Tensor allocate_slot_list(Context& context, const Tensor& ids) {
  return context.allocate_tensor({ids.numel()}, DType::int64, Device::cpu());
}

}  // namespace

KeyIndex::KeyIndex(const Hashed& options, Padding padding)
    : admit_after_(options.admit_after),
      evict_after_(options.evict_after.value_or(INT64_MAX)),
      padding_(padding),
      salt_(static_cast<std::int64_t>(generate_random_number())) {
  rehash();
}

std::int64_t KeyIndex::get_byte_count(std::int64_t slot_bytes, IndexGrowth growth) const {
  return (key_count_ + growth.key_count) * kBytesPerKey +
         (get_row_count() + growth.row_count) * slot_bytes;
}

bool KeyIndex::can_address(IndexGrowth growth) const {
  return get_row_count() + growth.row_count <= kMaxSlotCount;
}

SlotSpan KeyIndex::to_slot_span(const Tensor& slots) const {
  return {make_index_array(slots), slots.numel(), slot_count_, Placement(), true, slots.owner()};
}

inline KeyIndex::Bucket& KeyIndex::find_bucket(std::int64_t key) const {
  std::int64_t index = get_bucket_index(key);
  while (buckets_[index].key != key && buckets_[index].is_used())
    index = index + 1 < capacity_ ? index + 1 : 0;
  return buckets_[index];
}

void KeyIndex::prefetch_bucket(std::span<const std::int64_t> keys, std::int64_t position) const {
  constexpr std::int64_t kPrefetchDistance = 24;
  if (position + kPrefetchDistance >= std::ssize(keys)) return;
  const Bucket* bucket = buckets_ + get_bucket_index(keys[position + kPrefetchDistance]);
  cpu::prefetch_line(bucket);
  cpu::prefetch_line(bucket + 4);
}

// The probes of a group of keys are interleaved. A loop for each key would have an unpredictable
// exit, and each misprediction keeps the cache misses of later keys from overlapping.
template <class Visit>
void KeyIndex::visit_buckets(std::span<const std::int64_t> keys, std::int64_t begin,
                             std::int64_t end, const Visit& visit) const {
  constexpr std::int64_t kGroupSize = 512;
  std::array<Bucket*, kGroupSize> found;
  std::array<std::int32_t, kGroupSize> pending;
  Bucket* const buckets_begin = buckets_;
  Bucket* const buckets_end = buckets_ + capacity_;
  for (; begin < end; begin += kGroupSize) {
    const auto group = keys.subspan(begin, std::min(kGroupSize, end - begin));
    for (std::int32_t i = 0; i < std::ssize(group); ++i) {
      cpu::prefetch_line(found[i] = buckets_begin + get_bucket_index(group[i]));
      pending[i] = i;
    }
    for (std::size_t pending_count = group.size(); pending_count > 0;) {
      const std::span probed(pending.data(), pending_count);
      pending_count = 0;  // Keys that need another probe move to the front.
      for (const std::int32_t i : probed) {
        const int is_collision = int{found[i]->key != group[i]} & int{found[i]->is_used()};
        Bucket* next = found[i] + is_collision;
        cpu::prefetch_line(found[i] = next != buckets_end ? next : buckets_begin);
        pending[pending_count] = i;
        pending_count += is_collision;
      }
    }
    for (std::int64_t i = 0; i < std::ssize(group); ++i) visit(begin + i, *found[i]);
  }
}

SlotSpan KeyIndex::find_slots(Context& context, const Tensor& ids) const {
  const Tensor result = allocate_slot_list(context, ids);
  auto* slots = result.mutable_data<std::int64_t>();
  const bool is_int64 = ids.dtype() == DType::int64;
  // Int32 ids are widened into the result, where each slot then replaces its key.
  if (!is_int64) std::copy_n(ids.data<std::int32_t>(), ids.numel(), slots);
  const auto keys = get_keys(is_int64 ? ids : result);
  const auto find_range = [&](std::int64_t begin, std::int64_t end) {
    visit_buckets(keys, begin, end, [&](std::int64_t i, const Bucket& bucket) {
      slots[i] = is_present(bucket) ? bucket.get_slot() : kNoRow;
    });
  };
  context.get_thread_pool().for_each_range(ids.numel(), ids.numel() * cpu::kCacheLineBytes,
                                           find_range);
  return to_slot_span(result);
}

SlotSpan KeyIndex::record_step(Context& context, const Tensor& ids, NewRows& new_rows) {
  const Tensor result = allocate_slot_list(context, ids);
  auto* slots = result.mutable_data<std::int64_t>();
  const auto keys = get_keys(ids);
  // A key that has a row writes only its own bucket, so those run in parallel.
  const auto update_range = [&, padding = padding_](std::int64_t begin, std::int64_t end) {
    visit_buckets(keys, begin, end, [&](std::int64_t i, Bucket& bucket) {
      slots[i] = is_present(bucket) && !padding.matches_id(keys[i]) ? bucket.get_slot() : kNoRow;
      if (slots[i] != kNoRow) bucket.last_update_step = step_ + 1;
    });
  };
  context.get_thread_pool().for_each_range(ids.numel(), ids.numel() * cpu::kCacheLineBytes,
                                           update_range);
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
    if (slots[i] != kNoRow || padding_.matches_id(keys[i])) continue;
    prefetch_bucket(keys, i);
    Bucket& bucket = find_or_insert_bucket(keys[i]);
    bucket.last_update_step = step_ + 1;
    if (++bucket.state >= admit_after_) allocate_slot(bucket, new_rows);
    slots[i] = bucket.get_slot();
  }
  // Before `last_update_step` wraps around.
  if (++step_ - last_eviction_step_ > kMaxHashedStepCount / 2) evict_expired_keys();
  return to_slot_span(result);
}

SlotSpan KeyIndex::insert_ids(Context& context, const Tensor& ids,
                              std::span<const KeyRecord> records, NewRows& new_rows) {
  const Tensor result = allocate_slot_list(context, ids);
  auto* slots = result.mutable_data<std::int64_t>();
  const auto keys = get_keys(ids);
  for (std::int64_t i = 0; i < std::ssize(keys); ++i) {
    prefetch_bucket(keys, i);
    const KeyRecord record = records.empty() ? KeyRecord{keys[i]} : records[i];
    slots[i] = kNoRow;
    // A record has expired if it was saved with a larger `evict_after`.
    if (record.idle_step_count >= evict_after_ || record.admission_count == KeyRecord::kSkipped)
      continue;
    Bucket& bucket = find_or_insert_bucket(record.key);
    bucket.last_update_step = step_ - std::clamp(record.idle_step_count, 0, kMaxHashedStepCount);
    if (can_evict() && record.idle_step_count > 0)
      expiry_tree_.add_step((&bucket - buckets_) / kBucketsPerBlock, bucket.last_update_step);
    if (!bucket.has_row() && record.admission_count <= 0) allocate_slot(bucket, new_rows);
    if (!bucket.has_row()) bucket.state = std::min(record.admission_count, kMaxHashedStepCount);
    slots[i] = bucket.get_slot();
  }
  return to_slot_span(result);
}

KeyIndex::Bucket& KeyIndex::find_or_insert_bucket(std::int64_t key) {
  Bucket* bucket = &find_bucket(key);
  if (is_present(*bucket)) return *bucket;
  if (bucket->has_row()) free_slots_.push_back(bucket->get_slot());
  if (!bucket->is_used()) {
    if (is_overloaded(key_count_ + 1, capacity_)) {
      rehash();
      bucket = &find_bucket(key);
    }
    ++key_count_;
    reserved_key_count_ = std::max<std::int64_t>(0, reserved_key_count_ - 1);
  }
  return *bucket = {key, step_, 0};
}

void KeyIndex::allocate_slot(Bucket& bucket, NewRows& new_rows) {
  if (free_slots_.empty()) free_slots_.push_back(slot_count_++);
  bucket.state = Bucket::kHasRow + free_slots_.back();
  free_slots_.pop_back();
  new_rows.add_row(bucket.key, bucket.get_slot());
}

void KeyIndex::visit_keys(std::span<const std::int64_t> ids,
                          FunctionRef<void(std::int64_t, KeyStatus)> visit) const {
  visit_buckets(ids, 0, std::ssize(ids), [&](std::int64_t i, const Bucket& bucket) {
    const std::int64_t admission_count = is_present(bucket) ? bucket.state : 0;
    // A loaded count may exceed `admit_after`.
    visit(ids[i],
          {bucket.is_used(), padding_.matches_id(ids[i]),
           bucket.has_row() ? 0 : std::max<std::int64_t>(1, admit_after_ - admission_count)});
  });
}

void KeyIndex::reserve_ids(std::int64_t id_count) {
  const std::int64_t capacity = get_capacity(key_count_ + id_count);
  if (is_overloaded(key_count_ + id_count, capacity_) && spare_memory_.size(0) < capacity)
    spare_memory_ = Tensor::zeros({capacity + capacity / 8, sizeof(Bucket)}, DType::byte);
  reserved_key_count_ = id_count;
}

template <class Visit>
void KeyIndex::visit_idle_buckets(std::int64_t min_idle_step_count, const Visit& visit) {
  const auto last_step = static_cast<std::uint32_t>(step_ - min_idle_step_count);
  expiry_tree_.scan_blocks(last_step, [&](std::int64_t block_index) {
    const std::int64_t first = block_index * kBucketsPerBlock;
    const std::int64_t end = std::min(first + kBucketsPerBlock, capacity_);
    std::uint32_t earliest_step = step_;
    for (std::int64_t i = first; i < end;) {
      const Bucket& bucket = buckets_[i];
      const std::uint32_t step = bucket.is_used() ? bucket.last_update_step : step_;
      if (bucket.is_used() && get_earlier_step(step, last_step) == step && visit(i)) continue;
      earliest_step = get_earlier_step(earliest_step, step);
      ++i;
    }
    return earliest_step;
  });
}

void KeyIndex::erase_bucket(std::int64_t bucket_index) {
  if (buckets_[bucket_index].has_row()) free_slots_.push_back(buckets_[bucket_index].get_slot());
  --key_count_;
  const auto get_distance = [&](std::int64_t from, std::int64_t to) {
    return to >= from ? to - from : to - from + capacity_;
  };
  std::int64_t gap = bucket_index;
  for (std::int64_t i = bucket_index;;) {
    i = i + 1 < capacity_ ? i + 1 : 0;
    const Bucket& bucket = buckets_[i];
    if (!bucket.is_used()) break;
    if (get_distance(get_bucket_index(bucket.key), i) < get_distance(gap, i)) continue;
    if (gap / kBucketsPerBlock != i / kBucketsPerBlock)
      expiry_tree_.add_step(gap / kBucketsPerBlock, bucket.last_update_step);
    buckets_[std::exchange(gap, i)] = bucket;
  }
  buckets_[gap] = {};
}

void KeyIndex::erase_ids(std::span<const std::int64_t> ids) {
  for (std::int64_t i = 0; i < std::ssize(ids); ++i) {
    prefetch_bucket(ids, i);
    if (const Bucket& bucket = find_bucket(ids[i]); bucket.is_used())
      erase_bucket(&bucket - buckets_);
  }
}

void KeyIndex::evict_expired_keys() {
  last_eviction_step_ = step_;
  if (!can_evict()) return;
  visit_idle_buckets(evict_after_, [&](std::int64_t bucket_index) {
    erase_bucket(bucket_index);
    return true;
  });
}

void KeyIndex::age_keys(std::int64_t step_count, std::span<const std::int64_t> kept_ids) {
  if (!can_evict()) return;
  step_count = std::min(step_count, evict_after_);
  evict_expired_keys();
  visit_buckets(kept_ids, 0, std::ssize(kept_ids), [&](std::int64_t i, Bucket& bucket) {
    if (bucket.is_used() && !padding_.matches_id(kept_ids[i]))
      bucket.last_update_step += step_count;
  });
  step_ += step_count;
  evict_expired_keys();
}

IndexGrowth KeyIndex::count_expiring_keys(std::int64_t step_count,
                                          FunctionRef<bool(std::int64_t)> is_kept) {
  IndexGrowth count;
  if (!can_evict()) return count;
  visit_idle_buckets(evict_after_ - std::min(step_count, evict_after_),
                     [&](std::int64_t bucket_index) {
                       const Bucket& bucket = buckets_[bucket_index];
                       if (!is_kept(bucket.key))
                         count = count + IndexGrowth{1, bucket.has_row() ? 1 : 0};
                       return false;
                     });
  return count;
}

void KeyIndex::compact_slots(FunctionRef<void(std::int64_t, std::int64_t)> move_row) {
  slot_count_ = get_row_count();
  std::erase_if(free_slots_, [&](std::int64_t slot) { return slot >= slot_count_; });
  for (Bucket& bucket : std::span(buckets_, capacity_)) {
    if (bucket.get_slot() < slot_count_) continue;
    move_row(bucket.get_slot(), free_slots_.back());
    bucket.state = Bucket::kHasRow + free_slots_.back();
    free_slots_.pop_back();
  }
  free_slots_.shrink_to_fit();
  if (capacity_ > get_capacity(key_count_ + reserved_key_count_)) rehash();
}

void KeyIndex::clear_keys(std::int64_t step_count) {
  step_ = last_eviction_step_ = static_cast<std::uint32_t>(step_count);
  capacity_ = slot_count_ = 0;
  free_slots_.clear();
  rehash();
}

// Bucket indices ascend alike in both arrays, so the old pages are released as the new ones are
// first touched.
void KeyIndex::rehash() {
  constexpr std::int64_t kBucketsPerPage = kHugePageBytes / sizeof(Bucket);
  const std::span old(buckets_, capacity_);
  const std::int64_t present_count =
      std::ranges::count_if(old, [&](const Bucket& bucket) { return is_present(bucket); });
  const std::int64_t capacity = get_capacity(present_count + reserved_key_count_);
  if (spare_memory_.size(0) < capacity)
    spare_memory_ = Tensor::zeros({capacity, sizeof(Bucket)}, DType::byte);
  if (can_evict()) {  // The next eviction scans all blocks, and so finds their bounds.
    expiry_tree_ = ExpiryTree(round_up(capacity, kBucketsPerBlock) / kBucketsPerBlock,
                              static_cast<std::uint32_t>(step_ - evict_after_));
  }
  const Tensor old_memory = std::exchange(memory_, std::exchange(spare_memory_, {}));
  buckets_ = static_cast<Bucket*>(memory_.mutable_raw());
  capacity_ = capacity;
  key_count_ = present_count;
  for (std::int64_t i = 0; i < std::ssize(old); ++i) {
    if (is_present(old[i])) {
      find_bucket(old[i].key) = old[i];
    } else if (old[i].has_row()) {
      free_slots_.push_back(old[i].get_slot());
    }
    if ((i + 1) % kBucketsPerPage == 0)
      release_pages(&old[i + 1 - kBucketsPerPage], kHugePageBytes);
  }
}

KeyRecord KeyIndex::make_record(const Bucket& bucket) const {
  const auto idle_step_count =
      std::min<std::uint32_t>(step_ - bucket.last_update_step, kMaxHashedStepCount);
  return {bucket.key, static_cast<std::int32_t>(idle_step_count),
          bucket.has_row() ? 0 : static_cast<std::int32_t>(bucket.state)};
}

void KeyIndex::scan_keys(std::int64_t& cursor, std::span<KeyRecord> records,
                         std::span<std::int64_t> slots) const {
  for (std::size_t i = 0; i < records.size(); ++i) {
    while (!is_present(buckets_[cursor])) ++cursor;
    const Bucket& bucket = buckets_[cursor++];
    records[i] = make_record(bucket);
    slots[i] = bucket.get_slot();
  }
}

// A partition is a range of hashes. Its keys are in the buckets of that range, or in the probe
// sequence that continues after them.
std::vector<KeyRecord> KeyIndex::list_partition(int partition_index, int partition_count) const {
  const auto get_first_bucket = [&](std::int64_t index) {
    return static_cast<std::int64_t>(static_cast<__int128>(index) * capacity_ / partition_count);
  };
  const std::int64_t first = get_first_bucket(partition_index);
  const std::int64_t last = get_first_bucket(std::int64_t{partition_index} + 1);
  std::vector<KeyRecord> records;
  for (std::int64_t i = first; i < first + capacity_; ++i) {
    const Bucket& bucket = buckets_[i < capacity_ ? i : i - capacity_];
    if (i >= last && !bucket.is_used()) break;
    if (is_present(bucket) &&
        map_hash_to_range(hash_key(bucket.key ^ salt_), partition_count) == partition_index)
      records.push_back(make_record(bucket));
  }
  return records;
}

}  // namespace gradshard::detail
