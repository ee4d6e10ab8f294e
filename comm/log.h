#pragma once

#include <string_view>

namespace gradshard::detail {

// These write to standard error, unless GRADSHARD_LOG sets a higher level.
void log_info(std::string_view message);
void log_warning(std::string_view message);

}  // namespace gradshard::detail
