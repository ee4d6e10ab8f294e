#pragma once

#include <cstdint>
#include <string>

namespace gradshard::detail {

/// Returns 64 bits from the system's entropy source.
std::uint64_t generate_random_number();
/// Returns such a number as 16 hexadecimal digits.
std::string generate_unique_name();

}  // namespace gradshard::detail
