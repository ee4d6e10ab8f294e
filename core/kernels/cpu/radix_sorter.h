#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <ranges>
#include <span>

#include "core/kernels/cpu/kernels.h"

namespace gradshard::detail::cpu {

inline constexpr int kMaxDigitBits = 12;

struct SortLayout {
  /// Hashed keys are truncated to fit an item of `item_bits`.
  SortLayout(const CpuKernelContext& context, const PlanKernelArgs& args, int item_bits = 128)
      : item_count(args.id_count),
        position_bits(std::bit_width(args.id_count)),
        key_bits(args.is_hashed
                     ? std::min(64, item_bits - position_bits)
                     : std::bit_width(std::max<std::uint64_t>(args.get_key_limit(), 2) - 1)),
        block_count(std::clamp<int>(static_cast<int>(args.id_count >> 14), 1,
                                    context.thread_pool.get_thread_count())) {
    // For a short list, clearing and summing many counters would dominate.
    const int max_digit_bits = std::clamp(position_bits - 2, 4, kMaxDigitBits);
    // The top bits of hashed keys distinguish nearly all of them.
    const int sorted_bits =
        args.is_hashed ? std::min(position_bits + 3, key_bits - kMaxDigitBits) : key_bits;
    pass_count = (sorted_bits + max_digit_bits - 1) / max_digit_bits;
    digit_bits = (sorted_bits + pass_count - 1) / pass_count;
    unsorted_bits = args.is_hashed ? key_bits - pass_count * digit_bits : 0;
  }

  bool needs_128_bits() const { return key_bits + position_bits > 64; }

  std::uint32_t item_count;
  int position_bits;
  int key_bits;
  int block_count;  ///< Ranges of the list that threads process in parallel.
  int pass_count;
  int digit_bits;
  int unsorted_bits;  ///< The low bits of a key that no pass sorts.
};

/// A stable LSD radix sort, whose result does not depend on the block count.
template <class Item>
class RadixSorter {
 public:
  RadixSorter(const CpuKernelContext& context, const SortLayout& layout, void* scratch)
      : context_(context),
        layout_(layout),
        items_(static_cast<Item*>(scratch)),
        spare_buffer_(items_ + layout.item_count),
        counters_(reinterpret_cast<std::uint32_t*>(spare_buffer_ + layout.item_count)) {}

  /// The caller fills this buffer. `sort_items` invalidates the pointer.
  Item* get_items() const { return items_; }

  void sort_items() {
    // One or two sorted runs are common: two workers' rows, or two tensors' entries.
    Item* end = items_ + layout_.item_count;
    Item* second_run = std::is_sorted_until(items_, end);
    if (!std::is_sorted(second_run, end)) {
      for (int pass = 0; pass < layout_.pass_count; ++pass) sort_by_digit(pass);
      if (layout_.unsorted_bits > 0) sort_ties();
    } else if (second_run != end) {
      merge_runs({items_, second_run}, {second_run, end});
    }
  }

  // The caller may reuse these two buffers after the sort.
  Item* get_spare_buffer() const { return spare_buffer_; }
  std::span<std::uint32_t> get_counters(int block) const {
    return {counters_ + (block << layout_.digit_bits), std::size_t{1} << layout_.digit_bits};
  }

  template <class Body>
  void for_each_block(const Body& body) const {
    context_.thread_pool.for_each(
        layout_.block_count, std::int64_t{layout_.item_count} * 64, [&](std::int64_t i) {
          const auto block = static_cast<int>(i);
          run_vectorized(context_.isa,
                         [&] { body(block, get_block_start(block), get_block_start(block + 1)); });
        });
  }

 private:
  std::uint32_t get_block_start(int block) const {
    return static_cast<std::uint32_t>(std::int64_t{layout_.item_count} * block /
                                      layout_.block_count);
  }

  // A block is filled from both ends at once, which hides the latency of the dependent loads.
  void merge_runs(std::span<const Item> a, std::span<const Item> b) {
    // The number of items from `a` among the first `count` merged items. All items are distinct.
    const auto count_items_from_a = [=](std::size_t count) {
      const auto candidates =
          std::views::iota(count - std::min(count, b.size()), std::min(count, a.size()) + 1);
      return *std::ranges::partition_point(candidates, [&](std::size_t a_count) {
        return a_count < a.size() && a_count < count && a[a_count] < b[count - a_count - 1];
      });
    };
    for_each_block([&](int /*block*/, std::size_t begin, std::size_t end) {
      const Item* a_first = a.data() + count_items_from_a(begin);
      const Item* b_first = b.data() + (begin - count_items_from_a(begin));
      const Item* a_end = a.data() + count_items_from_a(end);
      const Item* b_end = b.data() + (end - count_items_from_a(end));
      Item* front = spare_buffer_ + begin;
      Item* back = spare_buffer_ + end;
      while (const std::ptrdiff_t safe_count = std::min(a_end - a_first, b_end - b_first) / 2) {
        for (std::ptrdiff_t i = 0; i < safe_count; ++i) {
          const std::ptrdiff_t first_is_a = *a_first < *b_first ? 1 : 0;
          *front++ = std::min(*a_first, *b_first);
          a_first += first_is_a;
          b_first += 1 - first_is_a;
          const std::ptrdiff_t last_is_a = a_end[-1] > b_end[-1] ? 1 : 0;
          *--back = std::max(a_end[-1], b_end[-1]);
          a_end -= last_is_a;
          b_end -= 1 - last_is_a;
        }
      }
      std::merge(a_first, a_end, b_first, b_end, front);
    });
    std::swap(items_, spare_buffer_);
  }

  void sort_by_digit(int pass) {
    const int shift = layout_.position_bits + layout_.unsorted_bits + pass * layout_.digit_bits;
    const std::size_t mask = (std::size_t{1} << layout_.digit_bits) - 1;
    for_each_block([&](int block, std::uint32_t begin, std::uint32_t end) {
      count_digits(std::span(items_ + begin, items_ + end), shift, mask,
                   get_counters(block).data());
    });
    std::uint32_t total = 0;
    for (std::size_t digit = 0; digit <= mask; ++digit) {
      for (int block = 0; block < layout_.block_count; ++block) {
        total += std::exchange(get_counters(block)[digit], total);
      }
    }
    for_each_block([&](int block, std::uint32_t begin, std::uint32_t end) {
      scatter_items(std::span(items_ + begin, items_ + end), shift, mask,
                    get_counters(block).data(), spare_buffer_);
    });
    std::swap(items_, spare_buffer_);
  }

  void sort_ties() const {
    const int shift = layout_.position_bits + layout_.unsorted_bits;
    Item* const end = items_ + layout_.item_count;
    for (Item* next = items_; (next = std::is_sorted_until(next, end)) != end;) {
      const auto is_tied = [&, tie = *next >> shift](const Item& item) {
        return item >> shift == tie;
      };
      Item* first = next;
      while (first != items_ && is_tied(first[-1])) --first;
      std::sort(first, next = std::find_if_not(next, end, is_tied));
    }
  }

  static void count_digits(std::span<const Item> items, int shift, std::size_t mask,
                           std::uint32_t* counts) {
    std::fill_n(counts, mask + 1, 0);
#pragma GCC unroll 4
    for (const Item item : items) ++counts[(item >> shift) & mask];
  }

  // A tile's offsets are computed before its items move. In a single loop, repeated ids stall each
  // counter's load behind the preceding stores, which doubles the time.
  static void scatter_items(std::span<const Item> items, int shift, std::size_t mask,
                            std::uint32_t* next, Item* target) {
    std::array<std::uint32_t, 256> offsets;
    for (std::size_t first = 0; first < items.size(); first += offsets.size()) {
      const Item* tile = items.data() + first;
      const std::size_t count = std::min(offsets.size(), items.size() - first);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < count; ++i) {
        offsets[i] = next[(tile[i] >> shift) & mask]++;
        __builtin_prefetch(target + offsets[i], 1);
      }
#pragma GCC unroll 4
      for (std::size_t i = 0; i < count; ++i) target[offsets[i]] = tile[i];
    }
  }

  const CpuKernelContext& context_;
  const SortLayout& layout_;
  Item* items_;
  Item* spare_buffer_;
  std::uint32_t* counters_;
};

}  // namespace gradshard::detail::cpu
