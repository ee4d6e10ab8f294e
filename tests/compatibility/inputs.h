#pragma once

#include <cstdint>
#include <vector>

// Stored results depend on these formulas. They avoid <random>, whose distributions differ between
// standard libraries.

namespace gradshard::compatibility {

/// An integer in [0, `limit`).
inline std::int64_t generate_integer(std::int64_t seed, std::int64_t index, std::int64_t limit) {
  return (seed * 7919 + index * 104729 + (seed + index) * (seed + index) * 31) % 1000003 % limit;
}

/// Values of about -1 to 1 that use the whole mantissa, so their sum depends on the summation
/// order.
inline std::vector<float> generate_floats(std::int64_t seed, std::int64_t count) {
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i)
    values[i] = static_cast<float>(generate_integer(seed, i, 2001) - 1000) / 997.0F;
  return values;
}

/// Spreads `index` over the negative and positive 64-bit keys. Index 0 maps to key 0.
inline std::int64_t get_hashed_key(std::int64_t index) {
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(index) * 0x9e3779b97f4a7c15);
}

}  // namespace gradshard::compatibility
