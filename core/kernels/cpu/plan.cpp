#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <span>

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/radix_sorter.h"

namespace gradshard::detail::cpu {
namespace {

constexpr std::int32_t kFillWidth = 16;

/// Writes the bag of each position. `bag_indices` needs kFillWidth more elements than there are
/// ids, as filling in fixed widths avoids an unpredictable branch on most bags' lengths.
void expand_bag_indices(const PlanKernelArgs args, std::uint32_t* bag_indices) {
  for (std::uint32_t bag = 0; bag < args.bag_count; ++bag) {
    std::uint32_t* next = bag_indices + args.splits[bag];
    const std::uint32_t* end = bag_indices + args.splits[bag + 1];
    do {
      std::fill_n(next, kFillWidth, bag);
    } while ((next += kFillWidth) < end);
  }
}

/// A counting sort by id, for a dense table that has few rows relative to the number of ids. It
/// makes two passes over the ids, and computes the shards of only the distinct rows.
class CountingPlanner {
 public:
  static bool is_faster(const CpuKernelContext& context, const PlanKernelArgs& args) {
    return !args.is_hashed && args.row_count > 0 && args.row_count <= kMaxRowCount &&
           args.row_count <= 2 * std::int64_t{args.id_count} &&
           SortLayout(context, args).block_count <= 2;
  }

  CountingPlanner(const PlanKernelArgs& args, void* scratch)
      : args_(args),
        counters_(static_cast<std::uint32_t*>(scratch)),
        valid_ids_(counters_ + args.row_count),
        spare_buffer_(valid_ids_ + args.id_count) {}

  void build_plan(InvalidIndex& invalid_index) const {
    count_ids(invalid_index);
    const std::uint32_t row_count = find_rows();
    scatter_positions(row_count);
    if (args_.inverse == nullptr) return;
    for (std::uint32_t row = 0; row < row_count; ++row) counters_[args_.rows[row]] = row;
    for (std::size_t i = 0; i < args_.id_count; ++i)
      args_.inverse[i] = static_cast<std::int32_t>(counters_[valid_ids_[i]]);
  }

 private:
  static constexpr std::int64_t kMaxRowCount = 1 << 17;  // The counters must stay in the cache.

  void count_ids(InvalidIndex& invalid_index) const {
    const PlanKernelArgs args = args_;
    std::fill_n(counters_, args.row_count, 0);
    for (std::uint32_t i = 0; i < args.id_count; ++i) {
      std::int64_t id = args.ids[i];
      if (!is_index_in_range(id, args.row_count)) [[unlikely]]
        invalid_index.report_index(args.table_index, i, std::exchange(id, 0));
      valid_ids_[i] = static_cast<std::uint32_t>(id);
      ++counters_[id];
    }
  }

  /// Writes `rows` and `bounds`, and returns the row count.
  std::uint32_t find_rows() const {
    const PlanKernelArgs args = args_;
    std::uint32_t row_count = 0;
    for (std::uint32_t id = 0; id < args.row_count; ++id) {
      spare_buffer_[row_count] = id;
      row_count += counters_[id] != 0 ? 1 : 0;
    }
    const std::span ids(spare_buffer_, row_count);
    // While rows are written, `bounds[s + 1]` is the next index of shard `s`.
    const std::span next_indices(args.bounds + 1, args.placement.get_shard_count());
    std::fill_n(args.bounds, next_indices.size() + 1, 0);
    for (const std::uint32_t id : ids) ++next_indices[args.placement.get_shard(id)];
    std::exclusive_scan(next_indices.begin(), next_indices.end(), next_indices.begin(), 0U);
    for (const std::uint32_t id : ids) args.rows[next_indices[args.placement.get_shard(id)]++] = id;
    return row_count;
  }

  /// Writes `starts`, `order` and `bags`.
  void scatter_positions(std::uint32_t row_count) const {
    const PlanKernelArgs args = args_;
    std::uint32_t start = 0;
    for (std::uint32_t row = 0; row < row_count; ++row) {
      args.starts[row] = start;
      start += std::exchange(counters_[args.rows[row]], start);
    }
    args.starts[row_count] = start;
    // As in RadixSorter, a tile's offsets are computed before its positions are stored.
    std::array<std::uint32_t, 256> offsets;
    for (std::size_t first = 0; first < args.id_count; first += offsets.size()) {
      const std::size_t count = std::min(offsets.size(), args.id_count - first);
#pragma GCC unroll 4
      for (std::size_t i = 0; i < count; ++i) offsets[i] = counters_[valid_ids_[first + i]]++;
#pragma GCC unroll 4
      for (std::size_t i = 0; i < count; ++i)
        spare_buffer_[offsets[i]] = static_cast<std::uint32_t>(first + i);
    }
    // Scattered stores are faster in the scratch memory, which is in the cache.
    std::copy_n(spare_buffer_, args.id_count, args.order);
    if (args.splits == nullptr) return;
    expand_bag_indices(args, spare_buffer_);
    for (std::size_t i = 0; i < args.id_count; ++i) args.bags[i] = spare_buffer_[args.order[i]];
  }

  const PlanKernelArgs& args_;
  std::uint32_t* counters_;  // One for each row of the table.
  std::uint32_t* valid_ids_;
  std::uint32_t* spare_buffer_;
};

/// Sorts items with a key in the high bits and a position in the low bits, then writes the plan.
template <class Item>
class Planner {
 public:
  Planner(const CpuKernelContext& context, const PlanKernelArgs& args, void* scratch)
      : args_(args), layout_(context, args, 8 * sizeof(Item)), sorter_(context, layout_, scratch) {}

  /// Returns false if two keys differ only in truncated bits.
  bool try_build_plan(InvalidIndex& invalid_index) {
    make_items(invalid_index);
    sorter_.sort_items();
    const std::uint32_t row_count = find_rows();
    if (args_.is_hashed && has_collision()) return false;
    args_.is_hashed ? split_keys_by_shard(row_count) : split_by_shard(row_count);
    if (args_.splits != nullptr) find_bags();
    return true;
  }

 private:
  void make_items(InvalidIndex& invalid_index) const {
    sorter_.for_each_block([&](int /*block*/, std::uint32_t begin, std::uint32_t end) {
      const PlanKernelArgs args = args_;
      const int shift = layout_.position_bits;
      const int truncated_bits = 64 - layout_.key_bits;
      Item* items = sorter_.get_items();
      for (std::uint32_t i = begin; i < end && args.is_hashed; ++i)
        items[i] = Item{hash_key(args.ids[i]) >> truncated_bits} << shift | i;
      if (args.is_hashed) return;
      // Without a call in it, this loop is vectorised.
      std::uint64_t invalid_count = 0;
      for (std::size_t i = begin; i < end; ++i) {
        const std::int64_t id = args.ids[static_cast<std::int64_t>(i)];
        const bool is_valid = is_index_in_range(id, args.row_count);
        invalid_count += is_valid ? 0 : 1;
        items[i] = Item{args.get_sort_key(is_valid ? id : 0)} << shift | i;
      }
      for (std::uint32_t i = begin; i < end && invalid_count > 0; ++i) {
        if (!is_index_in_range(args.ids[i], args.row_count))
          invalid_index.report_index(args.table_index, i, args.ids[i]);
      }
    });
  }

  /// Writes all results except `bounds`, with sort keys instead of row ids. Returns the row count.
  std::uint32_t find_rows() const {
    if (args_.id_count == 0) return args_.starts[0] = 0;
    // Blocks process all items except the last, so that each item has a successor to compare with.
    const int shift = layout_.position_bits;
    const Item* items = sorter_.get_items();
    const std::size_t last = args_.id_count - 1;
    const auto ends_row = [=](std::size_t i) -> std::uint32_t {
      return (items[i] ^ items[i + 1]) >> shift != 0;
    };
    sorter_.for_each_block([&](int block, std::size_t begin, std::size_t end) {
      const auto mask = static_cast<std::uint32_t>((std::uint64_t{1} << shift) - 1);
      std::uint32_t* order = args_.order;
      for (std::size_t i = begin; i < end; ++i)
        order[i] = static_cast<std::uint32_t>(items[i]) & mask;
      std::uint32_t row_count = 0;
      for (std::size_t i = begin; i < std::min(end, last); ++i) row_count += ends_row(i);
      sorter_.get_counters(block)[0] = row_count;
    });
    std::uint32_t last_row = 0;
    for (int block = 0; block < layout_.block_count; ++block) {
      last_row += std::exchange(sorter_.get_counters(block)[0], last_row);
    }

    sorter_.for_each_block([&](int block, std::size_t begin, std::size_t end) {
      const PlanKernelArgs args = args_;
      end = std::min(end, last);
      if (args.inverse != nullptr) {
        for (std::size_t i = begin, row = sorter_.get_counters(block)[0]; i < end;
             row += ends_row(i++)) {
          args.inverse[args.order[i]] = static_cast<std::int32_t>(row);
        }
      }
      // Each occurrence overwrites its row's end, which avoids an unpredictable branch. A row that
      // continues in the next block is written by that block.
      while (end > begin && ends_row(end - 1) == 0) --end;
      const std::size_t first_row = sorter_.get_counters(block)[0];
      std::size_t row = first_row;
#pragma GCC unroll 4
      for (std::size_t i = begin; i < end; ++i) {
        args.starts[row + 1] = static_cast<std::uint32_t>(i + 1);
        row += ends_row(i);
      }
      for (std::size_t r = first_row; r < row; ++r) {
        args.rows[r] = static_cast<std::int64_t>(items[args.starts[r + 1] - 1] >> shift);
      }
    });
    args_.starts[0] = 0;
    args_.starts[last_row + 1] = args_.id_count;
    args_.rows[last_row] = static_cast<std::int64_t>(items[last] >> shift);
    if (args_.inverse != nullptr)
      args_.inverse[args_.order[last]] = static_cast<std::int32_t>(last_row);
    return last_row + 1;
  }

  /// Writes `bounds`, and converts sort keys back to row ids.
  void split_by_shard(std::uint32_t row_count) const {
    const std::span rows(args_.rows, row_count);
    args_.bounds[0] = 0;
    for (int shard = 0; shard < args_.placement.get_shard_count(); ++shard) {
      const std::int64_t first_key = shard * args_.row_count;
      const auto begin = rows.begin() + args_.bounds[shard];
      const auto end = std::lower_bound(begin, rows.end(), first_key + args_.row_count);
      if (shard > 0) std::for_each(begin, end, [=](std::int64_t& key) { key -= first_key; });
      args_.bounds[shard + 1] = static_cast<std::uint32_t>(end - rows.begin());
    }
  }

  bool has_collision() const {
    std::atomic<bool> has_found_collision = false;
    sorter_.for_each_block([&](int /*block*/, std::size_t begin, std::size_t end) {
      const PlanKernelArgs args = args_;
      const Item* items = sorter_.get_items();
      const int shift = layout_.position_bits;
      std::uint64_t differences = 0;
      for (std::size_t i = std::max<std::size_t>(begin, 1); i < end; ++i) {
        const std::uint64_t tie_mask = (items[i] ^ items[i - 1]) >> shift == 0 ? ~0ULL : 0;
        differences |= tie_mask & (args.ids[args.order[i]] ^ args.ids[args.order[i - 1]]);
      }
      if (differences != 0) has_found_collision = true;
    });
    return has_found_collision;
  }

  void split_keys_by_shard(std::uint32_t row_count) const {
    const PlanKernelArgs args = args_;
    const std::span rows(args.rows, row_count);
    for (std::size_t row = 0; row < row_count; ++row)
      rows[row] = args.ids[args.order[args.starts[row]]];
    for (int shard = 0; shard <= args.placement.get_shard_count(); ++shard) {
      const auto is_before = [&](std::int64_t key) {
        return args.placement.get_shard_of_key(key) < shard;
      };
      args.bounds[shard] =
          static_cast<std::uint32_t>(std::ranges::partition_point(rows, is_before) - rows.begin());
    }
  }

  void find_bags() const {
    auto* bag_indices = reinterpret_cast<std::uint32_t*>(sorter_.get_spare_buffer());
    const PlanKernelArgs args = args_;
    expand_bag_indices(args, bag_indices);
    sorter_.for_each_block([&](int /*block*/, std::size_t begin, std::size_t end) {
      for (std::size_t i = begin; i < end; ++i) args.bags[i] = bag_indices[args.order[i]];
    });
  }

  const PlanKernelArgs& args_;
  const SortLayout layout_;
  RadixSorter<Item> sorter_;
};

}  // namespace

std::int64_t get_plan_scratch_bytes(const CpuKernelContext& context, const PlanKernelArgs& args) {
  const SortLayout layout(context, args);
  const std::int64_t item_bytes = layout.needs_128_bits() ? 16 : 8;
  return 2 * item_bytes * args.id_count + (std::int64_t{4} * layout.block_count << kMaxDigitBits);
}

void build_plan(const CpuKernelContext& context, const PlanKernelArgs& args, void* scratch,
                InvalidIndex& invalid_index) {
  if (CountingPlanner::is_faster(context, args))
    return run_vectorized(context.isa,
                          [&] { CountingPlanner(args, scratch).build_plan(invalid_index); });
  const bool may_fit_64_bits = args.is_hashed || !SortLayout(context, args).needs_128_bits();
  if (may_fit_64_bits &&
      Planner<std::uint64_t>(context, args, scratch).try_build_plan(invalid_index))
    return;
  Planner<unsigned __int128>(context, args, scratch).try_build_plan(invalid_index);
}

}  // namespace gradshard::detail::cpu
