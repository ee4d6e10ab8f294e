#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradshard::detail {

struct Address {
  /// Parses "host:port" or "[::1]:port". Throws InvalidArgument.
  static Address parse(std::string_view text);
  std::string to_string() const;

  std::string host;
  std::uint16_t port = 0;
};

}  // namespace gradshard::detail
