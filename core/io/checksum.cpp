#include "core/io/checksum.h"

#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>
#if __has_include(<xxh_x86dispatch.h>)
#include <xxh_x86dispatch.h>  // Selects XXH3's instruction set at run time.
#endif

namespace gradshard::detail {

std::uint64_t compute_checksum(const void* data, std::size_t byte_count, std::uint64_t seed) {
  return XXH3_64bits_withSeed(data, byte_count, seed);
}

std::uint64_t compute_chunked_checksum(FunctionRef<void(ChecksumSink)> write_chunks) {
  XXH3_state_t hash{};
  XXH3_64bits_reset(&hash);
  write_chunks([&](const void* data, std::size_t byte_count) {
    XXH3_64bits_update(&hash, data, byte_count);
  });
  return XXH3_64bits_digest(&hash);
}

}  // namespace gradshard::detail
