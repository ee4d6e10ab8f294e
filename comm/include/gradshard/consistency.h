#pragma once

#include <cstdint>

namespace gradshard {

/// How the workers' steps are synchronized.
enum class Consistency : std::uint8_t {
  /// A step combines all workers' gradients into one update, which is bitwise identical in every
  /// run.
  sync,
  /// Like `async`, but a step blocks while its worker would be more than `staleness` steps ahead.
  bounded,
  /// Each worker's step is a separate update, applied when it arrives.
  async
};

constexpr const char* to_string(Consistency consistency) {
  if (consistency == Consistency::sync) return "sync";
  return consistency == Consistency::bounded ? "bounded" : "async";
}

}  // namespace gradshard
