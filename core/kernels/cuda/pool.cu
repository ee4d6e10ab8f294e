// The kernel that sums the rows of each bag.
//
// A thread group sums one chunk of kBagChunkSize ids. Phase 1 has a group for each bag's first
// chunk, and phase 0 one for each later chunk: if the ids are divided into windows of
// kBagChunkSize, at most one later chunk begins in a window, in the bag that has the window's first
// id. The chunks of a long bag store partial sums, and the last group to arrive adds them in order.

#include "core/kernels/cuda/kernels.h"
#include "core/kernels/cuda/row_thread_group.cuh"
#include "core/kernels/cuda/table_reads.cuh"

namespace gradshard::detail::gpu {
namespace {

constexpr int kLoadCount = 4;
constexpr int kLaterChunkPhase = 0;
constexpr auto kChunkSize = static_cast<std::uint32_t>(kBagChunkSize);

/// The state of the long bag that begins in a window.
struct LongBag {
  std::uint32_t arrival_count;
  std::uint32_t row_count;  ///< The number of its ids that are not padding.
};

struct PoolKernelArgs {
  GatherKernelArgs gather;
  LongBag* long_bags = nullptr;  ///< Zeroed, one for each window.
  float* partials = nullptr;     ///< Two rows for each window.
};

/// A group has a lane for each of kLoadCount ids, even if its rows need fewer.
GRADSHARD_HOST_DEVICE std::int64_t get_group_dim(const GatherKernelArgs& args) {
  return std::max<std::int64_t>(args.dim, std::int64_t{4} * kLoadCount);
}

std::int64_t count_windows(const GatherKernelArgs& args) {
  return args.id_count > kChunkSize ? (args.id_count - 1) / kChunkSize + 1 : 0;
}

/// The ids of one thread group. A group without ids is inactive.
struct BagChunk {
  bool is_active = false;
  std::uint32_t bag = 0;
  std::uint32_t bag_start = 0;
  std::uint32_t bag_length = 0;
  std::uint32_t index = 0;
};

__device__ BagChunk load_first_chunk(const Bags& bags, std::uint32_t bag) {
  if (bag >= bags.count) return {};
  const std::uint32_t start = bags.splits[bag];
  return {true, bag, start, bags.splits[bag + 1] - start};
}

__device__ BagChunk find_later_chunk(const Bags& bags, const WarpRowGroup& group,
                                     std::uint32_t window) {
  const std::int64_t position = std::int64_t{window} * kChunkSize;
  const Segments segments = make_bag_segments(bags.splits, static_cast<std::uint32_t>(bags.count));
  BagChunk chunk = load_first_chunk(bags, group.find_row(segments, position));
  chunk.index = (position - chunk.bag_start + kChunkSize - 1) / kChunkSize;
  return chunk.index > 0 && std::int64_t{chunk.index} * kChunkSize < chunk.bag_length ? chunk
                                                                                      : BagChunk{};
}

template <class T, bool kIsAligned>
class ChunkPooler {
 public:
  __device__ ChunkPooler(const PoolKernelArgs& args, const WarpRowGroup& group,
                         const BagChunk& chunk, InvalidIndex* invalid_index)
      : args_(args.gather),
        scratch_(args),
        group_(group),
        chunk_(chunk),
        invalid_index_(invalid_index) {}

  __device__ void pool_chunk() const {
    const bool is_long = chunk_.bag_length > kChunkSize;
    int row_count = 0;
    for (int offset = 0; offset < get_dim(); offset += group_.get_column_stride()) {
      const int column = offset + group_.get_first_column();
      const Quad<float> sum = sum_rows(column, offset == 0, row_count);
      if (is_long) {
        store_quad<kIsAligned>(get_partial(chunk_.index), column, get_dim(), sum);
      } else if (chunk_.is_active) {
        store_result(sum, row_count, column);
      }
    }
    if (is_true_in_any_lane(is_long)) finish_long_bag(is_long, row_count);
  }

 private:
  using RowIndex = std::conditional_t<kIsAligned, std::uint32_t, std::uint64_t>;
  static constexpr RowIndex kNoRowIndex = ~RowIndex{0};

  /// The part of the table from one thread's first column on.
  struct Columns {
    const std::byte* first_row;
    RowIndex stride_bytes;
    int count;
  };

  __device__ int get_dim() const { return static_cast<int>(args_.dim); }

  /// A bag's first chunk has its window's odd slot, and a later one an even slot.
  __device__ float* get_partial(std::uint32_t chunk_index) const {
    const std::uint32_t window = chunk_.bag_start / kChunkSize + chunk_index;
    return scratch_.partials + (2 * window + (chunk_index == 0 ? 1 : 0)) * args_.dim;
  }

  /// Each lane loads and checks one id, and the group then adds their rows in order.
  __device__ Quad<float> sum_rows(int column, bool records_ids, int& row_count) const {
    const Bags& bags = args_.bags;
    const std::uint32_t first = chunk_.bag_start + chunk_.index * kChunkSize;
    const std::uint32_t length =
        min(chunk_.bag_length - chunk_.index * kChunkSize, std::uint32_t{kChunkSize});
    const auto load_id = [&](std::uint32_t index) {
      return index < length ? args_.ids[first + index] : 0;
    };
    // A lane past the row's end reads its first columns, which needs no branch.
    const int read_column = column < get_dim() ? column : 0;
    Columns columns{reinterpret_cast<const std::byte*>(get_row<T>(args_, 0) + read_column),
                    static_cast<RowIndex>(args_.stride * sizeof(float)), get_dim() - read_column};
    asm("" : "+l"(columns.first_row));  // Prevents recomputation for each row.

    Quad<float> sum;
    int lane_row_count = 0;
    std::int64_t next_id = load_id(group_.get_lane());
    for (std::uint32_t offset = 0; is_true_in_any_lane(offset < length); offset += group_.size()) {
      const std::uint32_t index = offset + group_.get_lane();
      const std::int64_t id = std::exchange(next_id, load_id(index + group_.size()));
      RowIndex lane_row = kNoRowIndex;
      float lane_weight = 1;
      if (index < length) {
        if (records_ids) record_id(args_, first + index, id, invalid_index_);
        if (is_index_in_range(id, args_.row_count) && !bags.is_padding(id)) {
          lane_row = id;
          lane_weight = bags.get_weight(first + index);
          ++lane_row_count;
        }
      }
      for (int lane = 0; lane < group_.size() && is_true_in_any_lane(offset + lane < length);
           lane += kLoadCount) {
        add_rows(sum, columns, lane_row, lane_weight, lane);
      }
    }
    if (bags.divisors != nullptr) row_count = group_.sum_lanes(lane_row_count);
    return sum;
  }

  /// Adds the rows of kLoadCount lanes from `first_lane` on. A lane without a row adds zeros.
  __device__ void add_rows(Quad<float>& sum, const Columns& columns, RowIndex lane_row,
                           float lane_weight, int first_lane) const {
    std::array<RowIndex, kLoadCount> rows;
#pragma unroll
    for (int k = 0; k < kLoadCount; ++k) rows[k] = group_.broadcast(lane_row, first_lane + k);
    std::array<Quad<T>, kLoadCount> quads;
#pragma unroll
    for (int k = 0; k < kLoadCount; ++k) {
      const auto* row = reinterpret_cast<const T*>(columns.first_row +
                                                   std::uint64_t{rows[k]} * columns.stride_bytes);
      if (rows[k] != kNoRowIndex)
        quads[k] = load_quad<kIsAligned>(row, 0, kIsAligned ? 4 : columns.count);
    }
    if (args_.bags.weights == nullptr) {
#pragma unroll
      for (const Quad<T>& quad : quads) add_quad(sum, widen_quad(quad));
      return;
    }
#pragma unroll
    for (int k = 0; k < kLoadCount; ++k) {
      const float weight = group_.broadcast(lane_weight, first_lane + k);
      add_quad(sum, multiply_quad(widen_quad(quads[k]), weight));
    }
  }

  __device__ void finish_long_bag(bool is_long, int chunk_row_count) const {
    LongBag* state = scratch_.long_bags + chunk_.bag_start / kChunkSize;
    const std::uint32_t chunk_count = (chunk_.bag_length - 1) / kChunkSize + 1;
    if (is_long && group_.is_leader())
      make_atomic_ref(state->row_count).fetch_add(chunk_row_count, ::cuda::memory_order_relaxed);
    if (!group_.arrive_at(&state->arrival_count, chunk_count, is_long)) return;
    const int row_count = make_atomic_ref(state->row_count).load(::cuda::memory_order_relaxed);
    for (int column = group_.get_first_column(); column < get_dim();
         column += group_.get_column_stride()) {
      Quad<float> total;
#pragma unroll 4
      for (std::uint32_t index = 0; index < chunk_count; ++index)
        add_quad(total, load_quad<kIsAligned>(get_partial(index), column, get_dim()));
      store_result(total, row_count, column);
    }
  }

  __device__ void store_result(Quad<float> sum, int row_count, int column) const {
    const Bags& bags = args_.bags;
    if (bags.divisors != nullptr) {
      const auto divisor = static_cast<float>(max(row_count, 1));
      if (column == 0) bags.divisors[chunk_.bag] = divisor;
      sum = divide_quad(sum, divisor);
    }
    store_quad_as<kIsAligned>(args_.out_dtype, args_.out, chunk_.bag * bags.out_stride, column,
                              get_dim(), sum);
  }

  const GatherKernelArgs& args_;
  const PoolKernelArgs& scratch_;
  const WarpRowGroup& group_;
  const BagChunk& chunk_;
  InvalidIndex* invalid_index_;
};

template <bool kIsAligned>
__global__ void __launch_bounds__(kBlockThreadCount, get_min_block_count(kIsAligned ? 64 : 80))
    pool_rows(const __grid_constant__ Batch<PoolKernelArgs, 2> batch, InvalidIndex* invalid_index) {
  const SubGrid grid = batch.locate_block();
  const PoolKernelArgs& args = batch.args_list[grid.args_index];
  const Bags& bags = args.gather.bags;
  const WarpRowGroup group(get_group_dim(args.gather), grid);
  const bool is_later = grid.phase == kLaterChunkPhase;
  std::uint32_t index = group.get_first_row();
  do {
    const BagChunk chunk =
        is_later ? find_later_chunk(bags, group, index) : load_first_chunk(bags, index);
    dispatch_weight_type(args.gather.dtype, [&](auto zero) {
      ChunkPooler<decltype(zero), kIsAligned>(args, group, chunk, invalid_index).pool_chunk();
    });
    index += group.get_row_stride();
  } while (!is_later && is_true_in_any_lane(index < bags.count));
}

}  // namespace

void launch_pool(std::span<const GatherKernelArgs> args_list, InvalidIndex* invalid_index,
                 MemoryPool& pool, Stream stream) {
  const auto count_partial_floats = [](const GatherKernelArgs& args) {
    return round_up(2 * count_windows(args) * args.dim, 4);
  };
  std::int64_t window_count = 0;
  std::int64_t float_count = 0;
  for (const GatherKernelArgs& args : args_list) {
    window_count += count_windows(args);
    float_count += count_partial_floats(args);
  }
  const Tensor long_bags = pool.allocate_tensor({window_count, sizeof(LongBag)}, DType::byte);
  const Tensor partials = pool.allocate_tensor({float_count}, DType::float32);
  if (window_count > 0)
    check_status(cudaMemsetAsync(long_bags.mutable_raw(), 0, long_bags.bytes(), stream),
                 "zeroing counters");

  auto* next_bag = static_cast<LongBag*>(long_bags.mutable_raw());
  auto* next_partial = partials.mutable_data<float>();
  const auto attach_scratch = [&](const GatherKernelArgs& args) {
    return PoolKernelArgs{args, std::exchange(next_bag, next_bag + count_windows(args)),
                          std::exchange(next_partial, next_partial + count_partial_floats(args))};
  };
  const auto count_threads = [](const PoolKernelArgs& args, int phase) {
    const GatherKernelArgs& gather = args.gather;
    return WarpRowGroup::count_threads(
        phase == kLaterChunkPhase ? count_windows(gather) : gather.bags.count,
        get_group_dim(gather));
  };
  const bool is_aligned = std::ranges::all_of(args_list, [](const GatherKernelArgs& args) {
    return has_aligned_rows(args) && args.row_count <= UINT32_MAX;  // It has 32-bit row indices.
  });
  launch_batches(make_kernel(is_aligned ? pool_rows<true> : pool_rows<false>), args_list,
                 attach_scratch, count_threads, stream, invalid_index);
}

}  // namespace gradshard::detail::gpu
