#include "comm/tcp/address.h"

#include <charconv>

#include "core/base/throw_error.h"

namespace gradshard::detail {

Address Address::parse(std::string_view text) {
  const std::size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool has_brackets = host.starts_with('[') && host.ends_with(']');
  if (has_brackets) host = host.substr(1, host.size() - 2);

  Address address{std::string(host)};
  const std::string_view port = text.substr(colon + 1);
  const auto [end, error] = std::from_chars(port.begin(), port.end(), address.port);
  if (colon == std::string_view::npos || error != std::errc() || end != port.end() ||
      host.empty() || host.find_first_of(has_brackets ? " /," : " /,:") != std::string_view::npos) {
    throw_error("'{}' is not an address such as host:7070 or [::1]:7070", text);
  }
  return address;
}

std::string Address::to_string() const {
  const bool needs_brackets = host.contains(':');
  return (needs_brackets ? "[" + host + "]" : host) + ":" + std::to_string(port);
}

}  // namespace gradshard::detail
