#pragma once

#include <string>
#include <vector>

#include "core/io/file.h"

namespace gradshard::detail {

/// The first byte of an input. It selects how the remaining bytes are interpreted.
enum class InputKind : char {
  sessions = 's',            ///< The bytes of two clients, separated by kSeparator.
  log = 'l',                 ///< A log's bytes.
  log_records = 'r',         ///< Log records, each ended by kSeparator. Checksums are added.
  manifest = 'm',            ///< A manifest without its checksum line, which is added.
  version_1_metadata = 'M',  ///< The first record of a version 1 log.
  version_1_request = 'R',   ///< Any other record of one.
};

inline constexpr std::string_view kSeparator = "<|>";

/// Returns valid inputs of each kind. They refer to the checkpoint "saved", which it writes to
/// `directory`.
std::vector<std::string> make_seeds(const Path& directory);

}  // namespace gradshard::detail
