#include "comm/polling.h"

#include <algorithm>
#include <thread>

namespace gradshard::detail {

bool poll_until(FunctionRef<PollResult()> poll, Timeout timeout) {
  using namespace std::chrono_literals;
  constexpr Clock::duration kSpinDuration = 20us;
  constexpr Clock::duration kYieldDuration = 2ms;
  constexpr Clock::duration kMaxSleepDuration = 4ms;

  const Clock::time_point start = Clock::now();
  for (Clock::time_point last_progress = start;;) {
    // Read the clock first, so that a process that was suspended polls again before it times out.
    const Clock::time_point now = Clock::now();
    const PollResult result = poll();
    if (result == PollResult::done) return true;
    if (std::chrono::duration_cast<Timeout>(now - start) >= timeout) return false;
    if (result == PollResult::progressed) last_progress = Clock::now();

    const Clock::duration idle_time = now - last_progress;
    if (idle_time > kYieldDuration) {
      // This adds at most 2% to a wait.
      std::this_thread::sleep_for(std::min(idle_time / 64, kMaxSleepDuration));
    } else if (idle_time > kSpinDuration) {
      std::this_thread::yield();
    }
  }
}

}  // namespace gradshard::detail
