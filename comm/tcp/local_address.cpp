#include "comm/tcp/local_address.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>

#include "core/base/throw_error.h"

namespace gradshard::detail {
namespace {

/// Returns an empty string for a loopback or link-local address.
std::string format_routable_address(const sockaddr& address) {
  const socklen_t size = address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::array<char, NI_MAXHOST> buffer{};
  getnameinfo(&address, size, buffer.data(), buffer.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string text = buffer.data();
  return text.starts_with("127.") || text == "::1" || text.starts_with("fe80:") ? "" : text;
}

/// Connecting a datagram socket only selects its route.
std::string find_source_address_for(const addrinfo& destination) {
  const int descriptor = socket(destination.ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
  if (descriptor < 0) return {};
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  const bool has_route = connect(descriptor, destination.ai_addr, destination.ai_addrlen) == 0 &&
                         getsockname(descriptor, source, &size) == 0;
  close(descriptor);
  return has_route ? format_routable_address(*source) : "";
}

}  // namespace

// Virtual machines that were restored from one snapshot share a boot id.
std::string get_network_namespace_id() {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  std::error_code ignored;
  return fmt::format("{} {} {}", boot_id,
                     std::filesystem::read_symlink("/proc/thread-self/ns/net", ignored).string(),
                     get_host_name());
}

std::string get_host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string find_source_address(const std::string& host) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_DGRAM;
  addrinfo* first = nullptr;
  if (getaddrinfo(host.c_str(), /*any port*/ "9", &hints, &first) != 0) return {};
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(first, freeaddrinfo);
  std::string address;
  for (const addrinfo* entry = first; entry != nullptr && address.empty(); entry = entry->ai_next)
    address = find_source_address_for(*entry);
  return address;
}

std::string get_interface_address(const std::string& interface_name) {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_name != interface_name || entry->ifa_addr == nullptr ||
          entry->ifa_addr->sa_family != family)
        continue;
      if (std::string address = format_routable_address(*entry->ifa_addr); !address.empty())
        return address;
    }
  }
  throw_error("host {} has no network interface '{}' with an address that other hosts can reach",
              get_host_name(), interface_name);
}

}  // namespace gradshard::detail
