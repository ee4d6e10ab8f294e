#pragma once

#include <memory>
#include <vector>

#include "comm/transport.h"

namespace gradshard::detail {

/// Returns one transport for each of `rank_count` threads of this process.
std::vector<std::unique_ptr<Transport>> make_in_process_transports(int rank_count);

}  // namespace gradshard::detail
