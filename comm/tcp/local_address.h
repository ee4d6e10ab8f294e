#pragma once

#include <string>

// This host's numeric IP addresses. Loopback and link-local ones are never returned, as other hosts
// cannot connect to them.

namespace gradshard::detail {

/// Equal in processes that share a loopback interface.
std::string get_network_namespace_id();

std::string get_host_name();

/// The address that packets to `host` come from, or an empty string. It sends none.
std::string find_source_address(const std::string& host);

/// Prefers IPv4. Throws InvalidArgument if the interface does not exist or has no such address.
std::string get_interface_address(const std::string& interface_name);

}  // namespace gradshard::detail
