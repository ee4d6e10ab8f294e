#pragma once

#include <cstddef>
#include <cstdint>

#include "core/base/function_ref.h"

namespace gradshard::detail {

/// 64-bit XXH3.
std::uint64_t compute_checksum(const void* data, std::size_t byte_count, std::uint64_t seed = 0);

using ChecksumSink = FunctionRef<void(const void* data, std::size_t byte_count)>;
/// Returns the checksum of the concatenated chunks that `write_chunks` passes to the sink.
std::uint64_t compute_chunked_checksum(FunctionRef<void(ChecksumSink)> write_chunks);

}  // namespace gradshard::detail
