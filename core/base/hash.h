#pragma once

#include <cstdint>

#include "core/base/host_device.h"

namespace gradshard::detail {

/// Output `counter` of the SplitMix64 sequence that starts at `seed`.
GRADSHARD_HOST_DEVICE constexpr std::uint64_t generate_random_bits(std::uint64_t seed,
                                                                   std::uint64_t counter) {
  std::uint64_t bits = seed + (counter + 1) * 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

/// A bijective hash. Its top bits select the key's shard, and plans sort keys by it.
constexpr std::uint64_t hash_key(std::int64_t key, std::uint64_t multiplier = 0xd6e8feb86659fd93) {
  auto bits = static_cast<std::uint64_t>(key);
  bits = (bits ^ (bits >> 32)) * multiplier;
  bits = (bits ^ (bits >> 32)) * multiplier;
  return bits ^ (bits >> 32);
}

/// Maps `bits` monotonically to [0, range_size).
constexpr std::int64_t map_hash_to_range(std::uint64_t bits, std::int64_t range_size) {
  return static_cast<std::int64_t>(static_cast<unsigned __int128>(bits) * range_size >> 64);
}

}  // namespace gradshard::detail
