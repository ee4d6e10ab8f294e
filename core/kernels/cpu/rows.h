#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "core/kernels/cpu/instruction_set.h"

namespace gradshard::detail::cpu {

inline constexpr std::int64_t kCacheLineBytes = 64;

/// The memory traffic for `row_count` rows, each of which occupies at least a cache line.
inline std::int64_t estimate_row_bytes(std::int64_t row_count, std::int64_t row_bytes) {
  return row_count * std::max(row_bytes, kCacheLineBytes);
}

/// Runs `loop(dim)` vectorised. Common widths of float rows are constants, so that loops unroll.
template <class T, class Loop>
void dispatch_dim(InstructionSet isa, std::int64_t dim, const Loop& loop) {
  const auto run_if = [&]<std::int64_t kDim>(std::integral_constant<std::int64_t, kDim> constant) {
    return dim == kDim && run_with_wide_vectors(isa, [&] { loop(constant); });
  };
  if constexpr (std::is_same_v<T, float>) {
    if (run_if(std::integral_constant<std::int64_t, 16>{}) ||
        run_if(std::integral_constant<std::int64_t, 32>{}) ||
        run_if(std::integral_constant<std::int64_t, 64>{})) {
      return;
    }
  }
  run_vectorized(isa, [&] { loop(dim); });
}

/// In rows: enough to saturate the memory system, few enough to stay in L1.
constexpr std::uint32_t get_prefetch_distance(std::int64_t row_bytes) {
  return static_cast<std::uint32_t>(std::clamp<std::int64_t>(8192 / row_bytes, 2, 64));
}

inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("");  // Otherwise GCC infers that a caller has no effect, and removes the call.
}

inline void prefetch_bytes(const void* row, std::int64_t bytes) {
  constexpr std::int64_t kMaxPrefetchBytes = 1024;  // The hardware prefetches the rest.
  const auto* first = static_cast<const char*>(row);
  bytes = std::min(bytes, kMaxPrefetchBytes);
  for (std::int64_t offset = 0; offset < bytes; offset += kCacheLineBytes)
    prefetch_line(first + offset);
  // Rows of other widths are only sometimes aligned, so a branch on that would be unpredictable.
  if ((reinterpret_cast<std::uintptr_t>(first) | bytes) % kCacheLineBytes != 0)
    prefetch_line(first + bytes - 1);
}

/// A prefetch that misses the TLB stalls the core for the page walk, which in a virtual machine is
/// as slow as the fetch. So every `kGroupSize` rows this prefetches the first line of each row in
/// the next group, and their page walks overlap. Loops over short rows overlap them anyway.
template <std::int64_t kGroupSize, class GetAddress>
void prefetch_pages(std::int64_t row, std::int64_t end, std::int64_t row_bytes,
                    const GetAddress& get_address) {
  if (row_bytes <= kCacheLineBytes || row % kGroupSize != 0 || row + 2 * kGroupSize > end) return;
  for (std::int64_t k = kGroupSize; k < 2 * kGroupSize; ++k) prefetch_line(get_address(row + k));
}

/// Writes complete output rows. An output larger than the caches uses non-temporal stores, which
/// avoid reading its old contents and keep hot rows cached.
class RowWriter {
 public:
  RowWriter(const void* output, std::int64_t row_count, std::int64_t row_bytes)
      : is_streaming_(row_count * row_bytes >= kMinStreamingBytes && row_bytes % 16 == 0 &&
                      reinterpret_cast<std::uintptr_t>(output) % 16 == 0) {}
  RowWriter(const RowWriter&) = delete;
  RowWriter& operator=(const RowWriter&) = delete;
  ~RowWriter() {
#ifdef __SSE2__
    if (is_streaming_) _mm_sfence();
#endif
  }

  template <class T>
  void prefetch_row(const T* row, std::int64_t count) const {
    if (!is_streaming_) cpu::prefetch_bytes(row, count * sizeof(T));
  }

  bool is_streaming() const { return is_streaming_; }

  template <class T>
  void write_row(T* __restrict target, const T* __restrict source, std::int64_t count) const {
#ifdef __SSE2__
    if (is_streaming_) {
      constexpr std::int64_t kStep = 16 / sizeof(T);
      for (std::int64_t i = 0; i < count; i += kStep) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(target + i),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i)));
      }
      return;
    }
#endif
    if (count == 1) {
      *target = *source;
    } else {
      std::memcpy(target, source, count * sizeof(T));
    }
  }

 private:
  static constexpr std::int64_t kMinStreamingBytes = 8 << 20;

  bool is_streaming_;
};

}  // namespace gradshard::detail::cpu
