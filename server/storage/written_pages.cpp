#include "server/storage/written_pages.h"

#include <linux/mman.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstring>

namespace gradshard::detail {
namespace {

// Regions with different page sizes are separate mappings, of which a process has a limited number.
constexpr std::int64_t kMaxRegionCount = 128;
constexpr std::int64_t kMinRegionBytes = 16 * kHugePageBytes;
// A write collapses memory in proportion to its own size, so that none waits for a whole table.
constexpr std::int64_t kCollapsedBytesPerRow = 32 << 10;

/// The result is ignored, as the advice changes no contents.
void advise_kernel(std::span<std::byte> memory, int advice) {
  if (!memory.empty()) madvise(memory.data(), memory.size(), advice);
}

}  // namespace

bool is_all_zeros(std::span<const std::byte> bytes) {
  return bytes.empty() || (bytes[0] == std::byte{0} &&
                           std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

WrittenPages::WrittenPages(const Tensor& array)
    : memory_(static_cast<std::byte*>(array.mutable_raw()),
              round_up(array.bytes(), kHugePageBytes)),
      row_bytes_(array.bytes() / array.size(0)),
      page_shift_(std::countr_zero(static_cast<unsigned>(getpagesize()))),
      region_bytes_(
          std::max(kMinRegionBytes, round_up(array.bytes() / kMaxRegionCount, kHugePageBytes))),
      is_page_written_(memory_.size() >> page_shift_) {
  for (std::int64_t offset = 0; offset < array.bytes(); offset += region_bytes_) {
    const std::int64_t bytes = std::min(region_bytes_, array.bytes() - offset);
    missing_page_counts_.push_back((bytes >> page_shift_) / 2 + 1);
    ++sparse_region_count_;
  }
  advise_kernel(memory_, MADV_NOHUGEPAGE);
}

std::span<std::byte> WrittenPages::get_region(std::int64_t region_index) const {
  const std::int64_t offset = std::min(region_index * region_bytes_, std::ssize(memory_));
  return memory_.subspan(offset, std::min(region_bytes_, std::ssize(memory_) - offset));
}

void WrittenPages::record_page(std::int64_t page_index) {
  is_page_written_[page_index] = true;
  const std::int64_t region_index = (page_index << page_shift_) / region_bytes_;
  if (--missing_page_counts_[region_index] != 0) return;
  --sparse_region_count_;
  uncollapsed_.push_back(get_region(region_index));
  advise_kernel(get_region(region_index), MADV_HUGEPAGE);
  // A sequential write, as by a load, then finds huge pages and leaves nothing to collapse.
  advise_kernel(get_region(region_index + 1), MADV_HUGEPAGE);
}

void WrittenPages::record_slots(const SlotSpan& slots) {
  const std::int64_t slot_count = std::ssize(memory_) / row_bytes_;
  for (std::int64_t i = 0; i < slots.size && sparse_region_count_ > 0; ++i) {
    const std::int64_t slot = slots.placement.get_slot(slots.values[i]);
    if (slots.values[i] == kNoRow || !is_index_in_range(slot, slot_count)) continue;
    const std::int64_t last_page = ((slot + 1) * row_bytes_ - 1) >> page_shift_;
    for (std::int64_t page = slot * row_bytes_ >> page_shift_; page <= last_page; ++page) {
      if (!is_page_written_[page]) record_page(page);
    }
  }
  collapse_pages(slots.size * kCollapsedBytesPerRow);
}

void WrittenPages::record_range(std::int64_t first, std::int64_t end) {
  const std::int64_t page_bytes = std::int64_t{1} << page_shift_;
  std::int64_t offset = first * row_bytes_ / page_bytes * page_bytes;
  std::int64_t zeros_offset = offset;
  for (; offset < end * row_bytes_; offset += page_bytes) {
    if (!is_dense(offset / region_bytes_)) {
      if (is_all_zeros(memory_.subspan(offset, page_bytes))) continue;
      if (!is_page_written_[offset >> page_shift_]) record_page(offset >> page_shift_);
    }
    advise_kernel(memory_.subspan(zeros_offset, offset - zeros_offset), MADV_DONTNEED);
    zeros_offset = offset + page_bytes;
  }
  advise_kernel(memory_.subspan(zeros_offset, offset - zeros_offset), MADV_DONTNEED);
  collapse_pages((end - first) * kCollapsedBytesPerRow);
}

void WrittenPages::collapse_pages(std::int64_t bytes) {
  for (bytes = round_up(bytes, kHugePageBytes); bytes > 0 && !uncollapsed_.empty();) {
    std::span<std::byte>& region = uncollapsed_.front();
    const std::int64_t collapsed_bytes = std::min(bytes, std::ssize(region));
    advise_kernel(region.first(collapsed_bytes), MADV_COLLAPSE);
    bytes -= collapsed_bytes;
    region = region.subspan(collapsed_bytes);
    if (region.empty()) uncollapsed_.pop_front();
  }
}

}  // namespace gradshard::detail
