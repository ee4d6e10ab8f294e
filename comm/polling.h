#pragma once

#include <chrono>
#include <cstdint>

#include "core/base/function_ref.h"

namespace gradshard::detail {

using Clock = std::chrono::steady_clock;
using Timeout = std::chrono::milliseconds;
inline constexpr Timeout kNoTimeout = Timeout::max();

/// How long a failing rank waits for its pending sends.
inline constexpr Timeout kErrorFlushTimeout{200};

/// How often a wait polls `ClusterOptions::is_interrupted`, and the error if that returns true.
inline constexpr Timeout kInterruptPollInterval{100};
inline constexpr const char* kInterruptedMessage = "interrupted while waiting for a peer";

enum class PollResult : std::uint8_t { idle, progressed, done };

/// Calls `poll` until it returns `done`, or returns false after `timeout`. The sleep between calls
/// grows with the time since the last progress.
bool poll_until(FunctionRef<PollResult()> poll, Timeout timeout);

inline double get_seconds(Timeout timeout) {
  return std::chrono::duration<double>(timeout).count();
}

}  // namespace gradshard::detail
