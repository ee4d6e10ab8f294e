#pragma once

#include "core/kernels/cuda/quad.cuh"
#include "core/kernels/cuda/row_thread_group.cuh"

namespace gradshard::detail::gpu {

/// Shared memory with a quad of `double` for each thread of the block.
template <int kMaxBlockThreadCount>
__device__ void* get_exchange_buffer() {
  __shared__ std::array<uint4, std::size_t{2} * kMaxBlockThreadCount> buffer;
  return buffer.data();
}

/// A row's sum of squares, added in the order of `cpu::sum_squares`, so that the results are
/// bitwise identical: column `c` goes to accumulator `c % 16`, from left to right, and the 16 are
/// then folded in halves. Lane `l` of the group keeps the accumulators from `4 * (l % 4)` on.
template <class Sum, class RowGroup>
class SquareSum {
  static constexpr bool kIsBlock = std::is_same_v<RowGroup, BlockRowGroup>;

 public:
  __device__ explicit SquareSum(const RowGroup& group) : group_(group) {}

  /// Adds each lane's quad of the row's next columns. The whole group must call it.
  __device__ void add_columns(const Quad<float>& values) {
    Quad<Sum> squares;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      squares.elements[i] = Sum{values.elements[i]} * Sum{values.elements[i]};
    if (!kIsBlock && group_.size() <= 4) return add_quad(sums_, squares);
    Quad<Sum>* quads = get_group_buffer();
    quads[group_.get_lane()] = squares;
    group_.synchronize();
    if (is_in_first_warp()) {
#pragma unroll 2
      for (int lane = group_.get_lane() % 4; lane < group_.size(); lane += 4)
        add_quad(sums_, quads[lane]);
    }
    group_.synchronize();
  }

  /// The whole group must call it, and every lane gets the result.
  __device__ Sum get_total() {
    for (int distance = min(group_.size() / 2, 2); distance > 0; distance /= 2) {
#pragma unroll
      for (Sum& sum : sums_.elements) sum += __shfl_xor_sync(kFullWarp, sum, distance);
    }
    Sum total = (sums_.elements[0] + sums_.elements[2]) + (sums_.elements[1] + sums_.elements[3]);
    if constexpr (kIsBlock) {
      Sum& shared_total = get_group_buffer()->elements[0];
      if (group_.is_leader()) shared_total = total;
      group_.synchronize();
      total = shared_total;
      group_.synchronize();
    }
    return total;
  }

 private:
  __device__ bool is_in_first_warp() const { return !kIsBlock || threadIdx.x < 32; }

  /// A group has the same memory for either type of `Sum`, as other warps run independently.
  __device__ Quad<Sum>* get_group_buffer() const {
    constexpr int kMaxBlockThreadCount = kIsBlock ? kMaxRowGroupSize : kBlockThreadCount;
    void* buffer = get_exchange_buffer<kMaxBlockThreadCount>();
    return reinterpret_cast<Quad<Sum>*>(static_cast<Quad<double>*>(buffer) +
                                        (threadIdx.x - group_.get_lane()));
  }

  const RowGroup& group_;
  Quad<Sum> sums_;
};

}  // namespace gradshard::detail::gpu
