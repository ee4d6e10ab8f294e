#include <algorithm>
#include <array>
#include <cstring>

#include "core/kernels/cpu/kernels.h"
#include "core/kernels/cpu/rows.h"
#include "core/kernels/cpu/short_segment_reducer.h"

// Every loop here sums each output element from zero, in the order of the entries.

namespace gradshard::detail::cpu {
namespace {

template <class T, class Index>
class MatrixMultiplier {
 public:
  explicit MatrixMultiplier(const ProductKernelArgs& args)
      : args_(args),
        columns_(static_cast<const Index*>(args.columns.data)),
        values_(static_cast<const T*>(args.values)),
        out_(static_cast<T*>(args.out)),
        row_bytes_(args.column_count * sizeof(T)),
        prefetch_distance_(get_prefetch_distance(row_bytes_)) {}

  /// Keeps a tile of each row's sums in registers.
  void sum_rows(std::int64_t begin, std::int64_t end) const {
    if (args_.column_count == 1) return sum_single_column(begin, end);
    const RowWriter writer(out_, args_.row_count, row_bytes_);
    const bool should_prefetch = args_.inner_size * row_bytes_ > kCacheBytes;
    for (std::int64_t row = begin; row < end; ++row)
      sum_tiles<256>(row, 0, should_prefetch, writer);
  }

  /// For unordered entries: adds those in rows [begin, end) to the output.
  void scatter_entries(std::int64_t begin, std::int64_t end) const {
    const auto* rows = static_cast<const Index*>(args_.row_ids.data);
    std::fill(out_ + begin * args_.column_count, out_ + end * args_.column_count, 0);
    const bool should_prefetch =
        (args_.inner_size + args_.row_count) * row_bytes_ > 4 * kCacheBytes;
    std::array<std::int64_t, 1024> local_entries;
    for (std::int64_t next = 0; next < args_.entry_count;) {
      std::int64_t count = 0;
      for (const std::int64_t last = std::min(next + std::ssize(local_entries), args_.entry_count);
           next < last; ++next) {
        local_entries[count] = next;
        count += is_index_in_range(rows[next] - begin, end - begin) ? 1 : 0;
      }
      for (std::int64_t i = 0; i < count; ++i) {
        if (should_prefetch && i + prefetch_distance_ < count) {
          prefetch_bytes(get_dense_row(local_entries[i + prefetch_distance_]), row_bytes_);
          prefetch_bytes(out_ + rows[local_entries[i + prefetch_distance_]] * args_.column_count,
                         row_bytes_);
        }
        add_scaled_row(out_ + rows[local_entries[i]] * args_.column_count,
                       values_[local_entries[i]], get_dense_row(local_entries[i]));
      }
    }
  }

 private:
  static constexpr std::int64_t kCacheBytes = 512 << 10;

  std::int64_t get_split(std::int64_t row) const {
    return static_cast<const Index*>(args_.splits.data)[row];
  }
  const T* get_dense_row(std::int64_t entry) const {
    return static_cast<const T*>(args_.dense) + columns_[entry] * args_.dense_stride;
  }

  void add_scaled_row(T* __restrict sums, T value, const T* __restrict row) const {
    if (args_.column_count == 1) {
      *sums += value * *row;
      return;
    }
#pragma omp simd
    for (std::int64_t i = 0; i < args_.column_count; ++i) sums[i] += value * row[i];
  }

  /// Products are computed in blocks, so that their loads do not depend on the row ends.
  void sum_single_column(std::int64_t row, std::int64_t end) const {
    constexpr std::int64_t kBlockSize = 2048;
    std::array<T, kBlockSize + ShortSegmentReducer<T, Index>::kMaxShortLength> products{};
    const auto* splits = static_cast<const Index*>(args_.splits.data);
    const auto compute_product = [&](std::int64_t entry) {
      return values_[entry] * *get_dense_row(entry);
    };
    while (row < end) {
      const std::int64_t first = splits[row];
      const std::int64_t end_row =
          std::upper_bound(splits + row, splits + std::min(row + kBlockSize, end) + 1,
                           first + kBlockSize) -
          splits - 1;
      if (end_row == row) {  // The row is longer than a block.
        T sum = 0;
        for (std::int64_t entry = first; entry < splits[row + 1]; ++entry)
          sum += compute_product(entry);
        out_[row++] = sum;
        continue;
      }
#pragma GCC unroll 4
      for (std::int64_t entry = first; entry < splits[end_row]; ++entry)
        products[entry - first] = compute_product(entry);
      const ShortSegmentReducer<T, Index> reducer{products.data(), std::ssize(products), splits,
                                                  first, 0};
      reducer.sum_segments(row, end_row, out_,
                           [&](std::int64_t segment) { return reducer.sum_segment(segment); });
      row = end_row;
    }
  }

  /// Covers the columns from `first` on with tiles of `kBytes`, and then with narrower ones.
  template <std::size_t kBytes>
  void sum_tiles(std::int64_t row, std::int64_t first, bool should_prefetch,
                 const RowWriter& writer) const {
    constexpr std::size_t kVectorBytes = std::min<std::size_t>(kBytes, 32);
    constexpr std::int64_t kLaneCount = kVectorBytes / sizeof(T);
    constexpr std::int64_t kVectorCount = kBytes / kVectorBytes;
    using Vector [[gnu::vector_size(kVectorBytes)]] = T;
    for (; first + kVectorCount * kLaneCount <= args_.column_count;
         first += kVectorCount * kLaneCount) {
      // NOLINTNEXTLINE(modernize-avoid-c-arrays): a template would drop the vector attribute
      Vector sums[kVectorCount] = {};
      const std::int64_t last_prefetched =
          should_prefetch && first == 0 ? args_.entry_count - prefetch_distance_ : 0;
      for (std::int64_t entry = get_split(row), end = get_split(row + 1); entry < end; ++entry) {
        if (entry < last_prefetched)
          prefetch_bytes(get_dense_row(entry + prefetch_distance_), row_bytes_);
#pragma GCC unroll 8
        for (std::int64_t i = 0; i < kVectorCount; ++i) {
          Vector dense_values;
          std::memcpy(&dense_values, get_dense_row(entry) + first + i * kLaneCount,
                      sizeof dense_values);
          sums[i] += values_[entry] * dense_values;
        }
      }
#pragma GCC unroll 8
      for (std::int64_t i = 0; i < kVectorCount; ++i) {
        const Vector sum = sums[i];
        T* target = out_ + row * args_.column_count + first + i * kLaneCount;
        if constexpr (kVectorBytes < 16) {
          std::memcpy(target, &sum, sizeof sum);
        } else {
          writer.write_row(target, reinterpret_cast<const T*>(&sum), kLaneCount);
        }
      }
    }
    if constexpr (kBytes > sizeof(T)) {
      if (first < args_.column_count) sum_tiles<kBytes / 2>(row, first, should_prefetch, writer);
    }
  }

  const ProductKernelArgs args_;
  const Index* columns_;
  const T* values_;
  T* out_;
  std::int64_t row_bytes_;
  std::int64_t prefetch_distance_;
};

template <class T, class Index>
void multiply_as(const CpuKernelContext& context, const ProductKernelArgs& args) {
  const std::int64_t moved_bytes =
      (args.entry_count + args.row_count) * (args.column_count * sizeof(T) + 16) / 4;
  if (args.row_ids.data == nullptr) {
    return context.thread_pool.for_each_range(
        args.row_count, moved_bytes, [&](std::int64_t begin, std::int64_t end) {
          run_vectorized(context.isa,
                         [&] { MatrixMultiplier<T, Index>(args).sum_rows(begin, end); });
        });
  }
  // Each part reads all row ids, so the part count is limited by the column count.
  const std::int64_t part_count =
      std::min<std::int64_t>(context.thread_pool.get_thread_count(), 2 + args.column_count / 4);
  const std::int64_t rows_per_part =
      moved_bytes < (1 << 20) ? args.row_count : (args.row_count + part_count - 1) / part_count;
  context.thread_pool.for_each(
      (args.row_count + rows_per_part - 1) / rows_per_part, moved_bytes, [&](std::int64_t part) {
        run_vectorized(context.isa, [&] {
          MatrixMultiplier<T, Index>(args).scatter_entries(
              part * rows_per_part, std::min((part + 1) * rows_per_part, args.row_count));
        });
      });
}

template <class T>
void multiply_as(const CpuKernelContext& context, const ProductKernelArgs& args) {
  if (args.columns.is_64_bit) return multiply_as<T, std::int64_t>(context, args);
  multiply_as<T, std::int32_t>(context, args);
}

}  // namespace

void multiply_matrices(const CpuKernelContext& context, const ProductKernelArgs& args) {
  if (args.dtype == DType::float64) return multiply_as<double>(context, args);
  multiply_as<float>(context, args);
}

}  // namespace gradshard::detail::cpu
