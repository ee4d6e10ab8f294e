#pragma once

#include <string>

#include "core/base/function_ref.h"
#include "server/checkpoint/manifest.h"

// Reads the file of a checkpoint's `SaveOptions::dense_state`. Each failure throws a FileError.

namespace gradshard::detail {

/// Checks only the size of the file, if the checkpoint has one.
void check_dense_state_file(const Manifest& manifest);

/// Returns at most 1 MiB. It uses only the manifest's directories.
std::string read_dense_state_chunk(const Manifest& manifest, int chunk_index);

/// Calls `read_chunk` for each chunk in order, and checks the checksum of the results.
void verify_dense_state(const Manifest& manifest,
                        FunctionRef<std::string(int chunk_index)> read_chunk);

}  // namespace gradshard::detail
