#include "server/engine/pending_keys.h"

#include <algorithm>

#include "server/protocol/table_checks.h"

namespace gradshard::detail {

void ReservedKeys::add_ids(const SlotIndex& index, std::span<const std::int64_t> ids) {
  index.visit_keys(ids, [&](std::int64_t key, KeyStatus status) {
    if (status.missing_occurrence_count > 0 && keys_.insert(key).second && !status.is_indexed)
      ++key_count_;
  });
}

void ReservedKeys::remove_ids(const SlotIndex& index, std::span<const std::int64_t> ids) {
  if (!keys_.empty()) {
    index.visit_keys(ids, [&](std::int64_t key, KeyStatus status) {
      if (keys_.erase(key) > 0 && !status.is_indexed && key_count_ > 0) --key_count_;
    });
  }
  if (keys_.empty()) *this = {};
}

void PendingKeys::add_ids(const SlotIndex& index, const ReservedKeys& reserved,
                          const UpdateBatch& batch, std::span<const std::int64_t> ids) {
  const bool is_step = batch.kind == UpdateKind::step;
  const bool admits_at_once = !is_step && batch.kind != UpdateKind::assign_key_counters;
  const std::int64_t added_count = admits_at_once ? kMaxHashedStepCount : 1;
  occurrence_counts_.reserve(occurrence_counts_.size() + ids.size());
  index.visit_keys(ids, [&](std::int64_t key, KeyStatus status) {
    if ((is_step && status.is_padding) || reserved.contains(key)) return;
    std::int64_t& count = occurrence_counts_[key];
    const std::int64_t previous_count = std::exchange(
        count, batch.is_separate_step ? count + added_count : std::max(count, added_count));
    const std::int64_t missing_count = status.missing_occurrence_count;
    if (previous_count == 0) {
      total_ = total_ + IndexGrowth{1, missing_count == 0 ? 1 : 0};
      if (!status.is_indexed) ++growth_.key_count;
    }
    if (previous_count < missing_count && count >= missing_count) {
      ++total_.row_count;
      ++growth_.row_count;
    }
  });
}

}  // namespace gradshard::detail
