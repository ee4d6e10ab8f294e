#pragma once

#include <cstdint>
#include <random>
#include <span>
#include <utility>

// Exact resumption requires the same order as in the program that saved the checkpoint. The results
// of std::shuffle and of the standard distributions can differ between library versions.

namespace word2vec {

/// Returns a uniform integer in [0, `limit`), by Lemire's multiplication with rejection.
inline std::uint64_t draw_uniform_integer(std::mt19937_64& engine, std::uint64_t limit) {
  const std::uint64_t min_remainder = -limit % limit;
  while (true) {
    const __uint128_t product = static_cast<__uint128_t>(engine()) * limit;
    if (static_cast<std::uint64_t>(product) >= min_remainder) return product >> 64;
  }
}

/// A Fisher-Yates shuffle of fewer than 2^32 `indices`, in which one draw serves two swaps. That is
/// the permutation of std::shuffle in GCC 12, which existing checkpoints depend on.
inline void shuffle_indices(std::span<std::int64_t> indices, std::uint64_t seed) {
  if (indices.empty()) return;
  std::mt19937_64 engine(seed);
  std::uint64_t i = 1;
  if (indices.size() % 2 == 0) std::swap(indices[i++], indices[draw_uniform_integer(engine, 2)]);
  for (; i < indices.size(); i += 2) {
    const std::uint64_t draw = draw_uniform_integer(engine, (i + 1) * (i + 2));
    std::swap(indices[i], indices[draw / (i + 2)]);
    std::swap(indices[i + 1], indices[draw % (i + 2)]);
  }
}

}  // namespace word2vec
