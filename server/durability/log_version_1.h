#pragma once

#include <string>
#include <string_view>

#include "server/protocol/shard_state.h"

// Decodes version 1 of the log, whose records are requests of version 1 of the protocol. What these
// functions read is frozen: only their results follow the current version.
// They throw InvalidArgument if a record is malformed.

namespace gradshard::detail {

/// For the first record.
LogMetadata decode_version_1_metadata(std::string_view record);
/// For any other record. Returns the same request in the current encoding.
std::string upgrade_version_1_request(std::string_view record);

}  // namespace gradshard::detail
