#pragma once

#include <string>
#include <string_view>

#include "server/service/connection.h"

namespace gradshard::detail {

/// Returns the complete response to a request for /healthz or /metrics, or to any other bytes.
std::string handle_http_request(ServiceContext& service, std::string_view header, bool lacks_tls);

}  // namespace gradshard::detail
