#include "core/io/random.h"

#include <fmt/format.h>

#include <random>

namespace gradshard::detail {

std::uint64_t generate_random_number() {
  std::random_device entropy;
  return std::uniform_int_distribution<std::uint64_t>()(entropy);
}

std::string generate_unique_name() { return fmt::format("{:016x}", generate_random_number()); }

}  // namespace gradshard::detail
